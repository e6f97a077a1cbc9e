"""Approximate inference for the population parameters: SVI and empirical Bayes.

Both split the tasks into `minibatches`, maximize the `objective` in `mode_search`, and build a `laplace` approximation
at the mode, which `svi` then optimizes further. `base` draws the population parameters from that Gaussian, applies
`corrections` to the draws, and samples the task-level variables in `conditional_draws`.
"""
