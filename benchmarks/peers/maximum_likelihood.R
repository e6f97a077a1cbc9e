# The maximized log likelihood of Gaussian tasks: by lme4 for one population, and by flexmix for gated clusters.
#
# The input table has the columns task, y, the inputs and, for clusters, one named feature.

args <- commandArgs(trailingOnly = TRUE)
if (length(args) < 5) stop("usage: Rscript maximum_likelihood.R INPUT OUTPUT SEED MODEL CLUSTERS")
rows <- read.csv(args[1])
cluster_count <- as.integer(args[5])
inputs <- paste(setdiff(names(rows), c("task", "y", "feature")), collapse = " + ")
set.seed(as.integer(args[3]))

log_likelihood <- if (cluster_count == 1) {
  control <- lme4::lmerControl(calc.derivs = FALSE)
  logLik(lme4::lmer(as.formula(sprintf("y ~ %s + (%s | task)", inputs, inputs)), rows, REML = FALSE, control = control))
} else {
  library(flexmix)
  mixed_model <- FLXMRlmm(random = as.formula(paste("~", inputs)), varFix = c(Random = FALSE, Residual = TRUE))
  formula <- as.formula(sprintf("y ~ %s | task", inputs))
  flexmix(formula, rows, k = cluster_count, model = mixed_model, concomitant = FLXPmultinom(~feature))@logLik
}
write.csv(data.frame(log_likelihood = as.numeric(log_likelihood)), args[2], row.names = FALSE)
