# Correlated per-task coefficients around one mean or several, by bayesm's Gibbs samplers.
#
# The input table has the columns task (from 0), y and then the inputs. The output has a row per draw: chain,
# divergent, and the mean_j and sd_j of the population, where j = 0 is the intercept. Mixtures also give
# each task's label_t.
#
# The samplers need conjugate priors, so for k coefficients Sigma ~ InverseWishart(k + 3, SCALE (k + 3) I) and
# mean ~ Normal(0, 100 Sigma). bayesm's default SCALE is 1. Gaussian tasks have per-task noise.

args <- commandArgs(trailingOnly = TRUE)
if (length(args) != 7) stop("usage: Rscript bayesm.R SCALE INPUT OUTPUT SEED {gaussian,bernoulli} CLUSTERS LENGTH")
scale <- as.numeric(args[1])
args <- args[-1]
is_gaussian <- args[4] == "gaussian"
cluster_count <- as.integer(args[5])
chain_count <- 4
core_count <- 2
draw_count <- 1000
# The first fifth is warm-up. Logistic tasks are updated by random-walk Metropolis, which needs more iterations.
thinning <- as.integer(args[6]) * if (is_gaussian) 4 else 16
mcmc <- list(R = 1.25 * draw_count * thinning, keep = thinning, nprint = 0)

rows <- read.csv(args[1])
inputs <- cbind(1, as.matrix(rows[setdiff(names(rows), c("task", "y"))]))
k <- ncol(inputs)

# A logistic regression is a choice between two alternatives: the first (y = 1) has the row's inputs, and
# the second has zeros.
build_task_data <- function(index) {
  if (is_gaussian) return(list(y = rows$y[index], X = inputs[index, , drop = FALSE]))
  design <- matrix(0, 2 * length(index), k)
  design[2 * seq_along(index) - 1, ] <- inputs[index, ]
  list(y = 2 - rows$y[index], X = design)
}
tasks <- lapply(split(seq_len(nrow(rows)), rows$task), build_task_data)

compute_moments <- function(mixture, draw) {
  components <- mixture$compdraw[[draw]]
  weights <- mixture$probdraw[draw, ]
  means <- sapply(components, `[[`, "mu")
  # rooti is the inverse of Sigma's upper Cholesky factor.
  variances <- sapply(components, function(component) colSums(solve(component$rooti)^2))
  c(means %*% weights, sqrt((variances + means^2) %*% weights - (means %*% weights)^2))
}

# The samplers do not return the labels, so they are drawn again given the coefficients.
sample_labels <- function(fit, draw) {
  coefficients <- t(fit$betadraw[, , draw])
  log_densities <- sapply(fit$nmix$compdraw[[draw]], function(component) {
    sum(log(diag(component$rooti))) - colSums(crossprod(component$rooti, coefficients - component$mu)^2) / 2
  })
  max.col(t(t(log_densities) + log(fit$nmix$probdraw[draw, ])) - log(rexp(length(log_densities))), "first")
}

sample_population <- function() {
  prior <- list(V = scale * (k + 3) * diag(k))
  if (is_gaussian && cluster_count == 1) {
    fit <- bayesm::rhierLinearModel(Data = list(regdata = tasks), Prior = prior, Mcmc = mcmc)
    return(cbind(unclass(fit$Deltadraw), sqrt(unclass(fit$Vbetadraw)[, seq(1, k^2, k + 1)])))
  }
  prior$ncomp <- cluster_count
  fit <- if (is_gaussian) {
    bayesm::rhierLinearMixture(Data = list(regdata = tasks), Prior = prior, Mcmc = mcmc)
  } else {
    bayesm::rhierMnlRwMixture(Data = list(p = 2, lgtdata = tasks), Prior = prior, Mcmc = mcmc)
  }
  t(sapply(seq_along(fit$nmix$compdraw), function(draw) {
    c(compute_moments(fit$nmix, draw), if (cluster_count > 1) sample_labels(fit, draw))
  }))
}

run_chain <- function(chain) {
  capture.output(monitored <- tail(sample_population(), draw_count))
  column_names <- c(paste0(rep(c("mean_", "sd_"), each = k), seq_len(k) - 1), paste0("label_", seq_along(tasks) - 1))
  dimnames(monitored) <- list(NULL, head(column_names, ncol(monitored)))
  data.frame(chain = chain, divergent = 0, monitored)
}

# This generator gives each worker a separate reproducible stream.
set.seed(as.integer(args[3]), kind = "L'Ecuyer-CMRG")
results <- parallel::mclapply(seq_len(chain_count) - 1, run_chain, mc.cores = core_count)

# mclapply returns a worker's error instead of raising it.
for (result in results) if (!is.data.frame(result)) stop("a chain failed: ", result)
write.csv(do.call(rbind, results), args[2], row.names = FALSE)
