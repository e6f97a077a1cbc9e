"""The `Model` class: a prior, a likelihood and an optional hidden layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from taskzoo.datasets import TaskData
from taskzoo.datasets.display import format_html
from taskzoo.models.checks import check_positive, to_float
from taskzoo.models.equations import align_equations, format_normal
from taskzoo.models.hidden import HiddenLayer
from taskzoo.models.law import Tasks
from taskzoo.models.likelihoods import Bernoulli, Gaussian, Likelihood
from taskzoo.models.priors.base import Prior, sample_vector
from taskzoo.models.program import Population, generate_data
from taskzoo.models.scaling import Scaling
from taskzoo.models.standardized import StandardizedData


class Model(eqx.Module):
    """eta = coef_t . h(x) + shared . z for a row of task t, with inputs x and shared inputs z.

    Args:
        prior: the distribution of coef_t, from `tz.priors`.
        likelihood: the distribution of the target given eta. None selects Bernoulli for a binary target, and
            Gaussian otherwise.
        hidden: the layer h. Without one, h(x) = (1, x).
        standardize: whether the prior applies to standardized data, or another fit's `scaling` to reuse.
        shared_scale: the prior standard deviation of each shared coefficient.
    """

    prior: Prior
    likelihood: Likelihood | None = None
    hidden: HiddenLayer | None = None
    standardize: bool | Scaling = eqx.field(static=True, default=True)
    shared_scale: float = eqx.field(converter=to_float, default=2.5, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "shared_scale")
        for name, expected_type, example in [
            ("prior", Prior, "tz.priors.SharedMean()"),
            ("likelihood", Likelihood | None, "tz.likelihoods.Gaussian()"),
            ("hidden", HiddenLayer | None, "tz.HiddenLayer(2)"),
            ("standardize", bool | Scaling, "True, False or fit.scaling"),
        ]:
            if not isinstance(getattr(self, name), expected_type):  # type: ignore[arg-type]
                raise TypeError(f"{name} must be something like {example}, not {getattr(self, name)!r}.")

    def resolve(self, data: TaskData) -> Model:
        """Return a copy with the likelihood, scaling and prior settings that `data` determine."""
        if not isinstance(data, TaskData):
            raise TypeError(f"Expected a TaskData, not {type(data).__name__}. See tz.TaskData.from_frame.")
        likelihood = self.likelihood or (Gaussian() if data.classes is None else Bernoulli())
        likelihood_name = type(likelihood).__name__
        if isinstance(self.standardize, Scaling):
            scaling = self.standardize.check_compatible(data, likelihood_name)
        else:
            y = likelihood.read_target(data)
            link_scaling = likelihood.compute_link_scaling(y, likelihood.read_row_parameter(data))
            scaling = Scaling.from_data(data, likelihood_name, link_scaling if self.standardize else None)
        return replace(self, prior=self.prior.resolve(data), likelihood=likelihood, standardize=scaling)

    def strip_metadata(self) -> Model:
        """Return a copy without the fields that only reading data needs, which would cause recompilation."""
        return replace(
            self,
            prior=self.prior.strip_metadata(),
            likelihood=self.resolved_likelihood.strip_metadata(),
            standardize=False,
        )

    @property
    def resolved_likelihood(self) -> Likelihood:
        assert self.likelihood is not None, "resolve the model first"
        return self.likelihood

    @property
    def scaling(self) -> Scaling:
        assert isinstance(self.standardize, Scaling), "resolve the model first"
        return self.standardize

    def standardized(self, data: TaskData, *, target: bool = True, row_parameter: bool = True) -> StandardizedData:
        """Return `data` on the scale of `program`.

        Set `target` to False if the rows have no targets, and `row_parameter` to False if they have none
        (trials, exposure or known noise).
        """
        model = self.resolve(data)
        likelihood = model.resolved_likelihood
        scaling = model.scaling
        y = likelihood.read_target(data) if target else np.zeros(data.n_rows)
        parameters = likelihood.read_row_parameter(data) if row_parameter else np.ones(data.n_rows)
        y, parameters = likelihood.standardize(y, parameters, scaling.center, scaling.scale)
        features: Any = scaling.features.standardize(data.features)
        tasks = Tasks(
            features=features,
            inputs=data.inputs if self.hidden is None else self.hidden.coefficient_names,
            n_shared=len(data.shared),
            n_raw_inputs=len(data.inputs),
        )
        inputs = scaling.inputs.standardize(data.x[:, 1:])
        x = np.column_stack([data.x[:, :1], inputs])
        shared_x = scaling.shared.standardize(data.shared_x)
        return StandardizedData(
            x=x, shared_x=shared_x, y=y, row_parameter=parameters, task_index=data.task_index, tasks=tasks
        )

    def sample_population(self, tasks: Tasks) -> Population:
        """Return the population parameters for `tasks`, sampling their latents with `numpyro.sample`."""
        return Population(
            distribution=self.prior(tasks),
            shared=sample_vector("shared", dist.Normal(jnp.zeros(tasks.n_shared), self.shared_scale)),
            hidden=None if self.hidden is None else self.hidden.sample_weights(tasks.n_raw_inputs),
            noise=self.resolved_likelihood.sample_noise(tasks),
        )

    def program(self, data: TaskData) -> Callable[..., None]:
        """Return the generative program, a plain NumPyro function with the sites "cluster", "coef" and "y".

        It works in standardized units. `program()` simulates targets for the rows of `data`, and
        `program(y=model.standardized(data).y)` observes them.
        """
        model = self.resolve(data)
        rows = model.standardized(data).with_graph(model.prior.link(data, None))
        # JAX caches the dtype to which it converts a NumPy array, so 32-bit and 64-bit programs must not share one.
        rows = replace(rows, task_index=rows.task_index.copy())

        def program(y: Any = None) -> None:
            generate_data(model.sample_population(rows.tasks), model.resolved_likelihood, model.hidden, rows, y)

        return program

    def __repr__(self) -> str:
        target_line, *noise_lines = (self.likelihood or Gaussian()).equations()
        if self.likelihood is None:
            target_line += ", or Bernoulli(sigmoid(eta)) if it has two values"
        if isinstance(self.standardize, Scaling):
            is_standardized = self.standardize.rescales_data
            has_shared = bool(self.standardize.shared.names)
        else:
            is_standardized = self.standardize
            has_shared = True
        hidden_lines = [] if self.hidden is None else self.hidden.equations()
        shared_lines = [format_normal("shared", self.shared_scale)] if has_shared else []
        eta_line = f"eta = coef[t] . (1, {'h' if hidden_lines else 'x'}){' + shared . z' if has_shared else ''}"
        lines = align_equations(
            [target_line, eta_line, *hidden_lines, *self.prior.equations(), *shared_lines, *noise_lines]
        )
        units = "standardized" if is_standardized else "raw"
        heading = f"Model: {type(self.prior).__name__} prior, for a row of task t, in {units} units"
        return "\n  ".join([heading, *lines])

    def _repr_html_(self) -> str:
        return format_html(repr(self))
