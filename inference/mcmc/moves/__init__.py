"""MCMC moves that update the cluster labels."""
