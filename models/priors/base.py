"""The base class of priors, and the hyperpriors that several of them share."""

from abc import abstractmethod
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.messages import mention_parameter
from taskzoo.models.checks import check_choice, check_positive, to_float
from taskzoo.models.equations import format_half_normal, format_number
from taskzoo.models.field import Links
from taskzoo.models.law import Law, Tasks


class Prior(eqx.Module):
    """A prior over task coefficients. It samples its latents with `numpyro.sample` and returns a `Law`.

    A latent with one value per cluster belongs in the plate `CLUSTER_PLATE`, and one with a value per task in
    `TASK_PLATE`.
    """

    #: Whether the prior is projective: `__call__` takes any number of tasks, and adding or removing tasks does not
    #: change the distribution of the others. Inference may then pad the task count, or process tasks in batches.
    separable: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass that overrides `__call__` does not inherit `separable`, which may no longer hold.
        if "__call__" in vars(cls) and "separable" not in vars(cls):
            cls.separable = False

    @abstractmethod
    def __call__(self, tasks: Tasks) -> Law:
        """Return the coefficient distribution of `tasks`, given latents that this method samples."""

    def equations(self) -> list[str]:
        """Return the lines that a model prints for this prior."""
        return [f"coef[t] ~ {' '.join(repr(self).split())}"]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the data columns that `link` reads. A saved fit keeps them."""
        return ()

    def link(self, data: TaskData, fitted: Links | None) -> Links | None:
        """Return the graph over the tasks of `data` if the prior has a `Field`, and None otherwise.

        For new tasks, `fitted` is the graph of the fit, and the result must include its nodes.
        """
        return None

    def resolve(self, data: TaskData) -> Prior:
        """Return a copy with any settings that are inferred from the fitted `data` and needed for later data."""
        return self

    def strip_metadata(self) -> Prior:
        """Return a copy without the fields that only `link` needs, which would cause recompilation."""
        return self


class Hierarchical(Prior):
    """The base class of priors that learn a mean and a random-effect covariance.

    Args:
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
        correlation: the concentration in R ~ LKJ(correlation).
    """

    covariance: str = eqx.field(static=True, default="full", kw_only=True)
    mean_scale: float = eqx.field(converter=to_float, default=2.5, kw_only=True)
    sd_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)
    correlation: float = eqx.field(converter=to_float, default=2.0, kw_only=True)

    def __check_init__(self) -> None:
        check_choice("covariance", self.covariance, "full", "diagonal")
        check_positive(self, "mean_scale", "sd_scale", "correlation")

    def format_covariance_equations(self, name: str = "covariance", sd: str = "sd", r: str = "R") -> list[str]:
        """Return the equations of the covariance `name`, with standard deviations `sd` and correlation matrix `r`.

        The second line is the hyperprior of `sd`.
        """
        sd_line = format_half_normal(sd, self.sd_scale)
        if self.covariance == "diagonal":
            return [f"{name} = diag({sd}^2)", sd_line]
        return [f"{name} = diag({sd}) {r} diag({sd})", sd_line, f"{r} ~ LKJ({format_number(self.correlation)})"]

    def sample_sd(self, name: str, selection: np.ndarray) -> Float[Array, "*cluster input"]:
        """Return standard deviations from the site `name` for the coefficients in `selection`, and zero elsewhere."""
        return _sample_selected(name, dist.HalfNormal, self.sd_scale, selection)

    def sample_correlation(self, size: int) -> Float[Array, "*cluster size size"]:
        """Return the Cholesky factor of a correlation matrix R with `size` rows, from C-vine partial correlations.

        Under LKJ, these are independent and Beta distributed (Lewandowski, Kurowicka and Joe, 2009).
        """
        if self.covariance == "diagonal" or size < 2:
            return jnp.eye(size)
        rows, columns = np.tril_indices(size, -1)
        concentration = self.correlation + (size - 2 - columns) / 2
        beta_variates = sample_vector("partial_correlation", _SymmetricBeta(concentration, concentration))
        flat_index = np.zeros((size, size), int)
        flat_index[rows, columns] = np.arange(len(rows))
        is_below_diagonal = np.tri(size, k=-1, dtype=bool)
        partial = jnp.where(is_below_diagonal, 2 * beta_variates[..., flat_index] - 1, 0.0)
        # This form of log(1 - partial^2) stays finite where a partial correlation rounds to -1.
        log_complement = jnp.log(4 * beta_variates * (1 - beta_variates))[..., flat_index]
        log_complement = jnp.where(is_below_diagonal, log_complement, 0.0)
        # Entry (i, j) is partial[i, j] times the norm that remains in the unit row i after its first j entries.
        remaining_norm = jnp.exp(0.5 * log_complement @ is_below_diagonal.T.astype(float))
        return (partial + jnp.eye(size)) * remaining_norm

    def sample_factor(self, selection: np.ndarray) -> Float[Array, "*cluster input rank"]:
        """Return a factor of the covariance of the coefficients in `selection`. The others have zero variance."""
        return self.sample_sd("sd", selection)[..., None] * (selection @ self.sample_correlation(selection.shape[1]))

    def sample_covariance(self, selection: np.ndarray) -> tuple[Array | None, Array | None]:
        """Return the covariance of the coefficients in `selection` as the `factor` and `scale` of a `Law`.

        A diagonal covariance of all coefficients is a `scale`, which keeps the cost linear in the number of inputs.
        """
        if self.covariance == "diagonal" and selection.shape[0] == selection.shape[1]:
            return None, self.sample_sd("sd", selection)
        return self.sample_factor(selection), None


class _SymmetricBeta(dist.Beta):
    """Beta(a, a) on the open interval. NumPyro's density also handles the endpoints, and is slow to compile."""

    def log_prob(self, value: Any) -> Any:
        concentration = self.concentration1
        log_gamma, log_gamma_of_sum = gammaln(jnp.stack([concentration, 2 * concentration]))
        return (concentration - 1) * jnp.log(value * (1 - value)) + log_gamma_of_sum - 2 * log_gamma


def sample_vector(name: str, distribution: dist.Distribution) -> Any:
    """Return a draw from `distribution` as one event at the site `name`. An empty vector records no site."""
    if distribution.batch_shape == (0,):
        return jnp.zeros(0)
    return numpyro.sample(name, distribution.to_event(len(distribution.batch_shape)))


def _sample_selected(name: str, distribution_type: Any, scale: Any, selection: np.ndarray | None) -> Array:
    """Return draws for the coefficients in `selection`, a matrix from `Tasks.select_coefficients`, or zeros."""
    if selection is not None:
        scale = jnp.broadcast_to(scale, len(selection))
    if selection is None or selection.shape[0] == selection.shape[1]:
        return sample_vector(name, distribution_type(scale=scale))
    return sample_vector(name, distribution_type(scale=scale @ selection)) @ selection.T


def sample_mean(scale: Any, selection: np.ndarray | None = None) -> Float[Array, " input"]:
    """Return mean ~ N(0, `scale`^2) for the coefficients in `selection`, and zero elsewhere.

    Without `selection`, the result has one entry for each entry of `scale`.
    """
    return _sample_selected("mean", dist.Normal, scale, selection)


def sample_trend(scale: Any, tasks: Tasks) -> Float[Array, "feature input"]:
    """Return the coefficients of the regression on the features of `tasks`, each N(0, `scale`^2)."""
    return sample_vector("trend", dist.Normal(jnp.zeros((tasks.n_features, tasks.n_inputs)), scale))


def require_features(prior: Prior, tasks: Tasks) -> None:
    """Raise a `DataError` that names `prior` if `tasks` have no features."""
    if tasks.n_features == 0:
        raise DataError(
            f"This {type(prior).__name__} prior needs task features, and the data have none. Name them with "
            + mention_parameter("task_features", "task_features=[...] when you build the TaskData")
            + "."
        )
