"""The inference layer. A line imports only from the lines below it, and names on one line do not import each other.

sharding        `fit_sharded`: one fit by several processes
api             `fit` and `load`
fits            the `Fit` classes, `compare` and `Stack`
storage         the saved format and its migrations
mcmc, approximate, posterior, scoring
                NUTS with partition moves; SVI and empirical Bayes; predictions and summaries; LOO and K-fold
diagnostics     R-hat, effective sample size and Pareto smoothing
result          the `Method` interface, its `Result`, and what is computed from each draw
density, hamiltonian
                log densities of a model on its data; the No-U-Turn trajectory for any potential function
gaussian        Gaussian potentials and batched linear algebra
runtime, draws, findings
                compilation, threads and progress bars; the `Draws` arrays; the `Diagnosis`

docs/architecture.md follows one call through them.
"""
