"""ArviZ's `log_prior` group, which power-scaling sensitivity analysis reads."""

import numpy as np

from taskzoo.inference.result.method import Result
from taskzoo.models.law import TASK_PLATE


def compute_log_priors(result: Result, draw_indices: np.ndarray, has_hyperparameters: bool) -> dict[str, np.ndarray]:
    """Return the log density of each top-level prior of `result` at `draw_indices`, by site and up to a constant.

    Without `has_hyperparameters`, the prior of the coefficients is itself top-level, and is returned as "coef".
    """
    log_priors = result.constrained.log_priors
    terms = {name: values[draw_indices] for name, values in log_priors.items() if name != TASK_PLATE}
    covariance = result.population.total_covariance
    if not has_hyperparameters and not covariance.factor.any() and covariance.scale.all():
        z_scores = (result.draws.coef[draw_indices] - result.population.mean[0]) / covariance.scale[0]
        terms["coef"] = -0.5 * (z_scores**2).sum((1, 2))
    return terms
