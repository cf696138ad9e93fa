"""Bayesian sampling for any model: it sees only a prior and a batched log-likelihood."""
