"""Binary targets."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from scipy.special import expit

from taskzoo.datasets import TaskData
from taskzoo.models.likelihoods.binomial import Logistic


class Bernoulli(Logistic):
    """y ~ Bernoulli(sigmoid(eta)), where y = 1 is the positive class `data.classes[1]`."""

    def equations(self) -> list[str]:
        return ["y ~ Bernoulli(sigmoid(eta))"]

    def read_target(self, data: TaskData) -> np.ndarray:
        return data.binary_y()

    def distribution(self, eta: Array, row_parameter: Any, noise: Array) -> dist.Distribution:
        return dist.BernoulliLogits(eta)

    def log_kernel(self, y: Array, eta: Array, row_parameter: Any) -> Array:
        return super().log_kernel(y, eta, 1.0)

    def compute_quantiles(
        self, probabilities: list[float], eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> Any:
        return (np.array(probabilities)[:, None] > 1 - expit(eta).mean(-1)).astype(float)
