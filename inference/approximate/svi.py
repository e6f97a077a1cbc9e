"""Stochastic variational inference with a full-rank Gaussian for the marginal posterior of the population."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.infer import Trace_ELBO
from numpyro.optim import Adam

from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.inference.approximate.base import Approximation, build_result, precompile_programs
from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.approximate.mode_search import Optimum, find_optimum
from taskzoo.inference.approximate.process_group import SINGLE_PROCESS, ProcessGroup
from taskzoo.inference.density.marginal import ObjectiveOptions, compute_marginal_log_density
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.diagnostics.psis import MAX_PARETO_K, estimate_pareto_k
from taskzoo.inference.findings import Finding
from taskzoo.inference.result.method import Result
from taskzoo.inference.runtime.compilation import jit_to_numpy
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.runtime.random import make_keys, wrap_key

_STEPS_PER_CALL = 5
_CALLS_PER_WINDOW = 10
_PARTICLE_COUNT = 4
#: The learning rate drops to the next value at each plateau of the ELBO. The plateau at the last value is convergence.
_LEARNING_RATES = (0.05, 0.02, 0.007)
_MAX_MODE_SEARCH_STEPS = 2000


@dataclass(frozen=True, kw_only=True)
class SVI(Approximation):
    """A full-rank Gaussian over the population parameters, with all task-level variables marginalized.

    It is initialized at the best mode of a multistart search, and diagnosed by Pareto-smoothed importance sampling.

    Args:
        starts: the number of random starts. By default 4 for mixtures and hidden layers, otherwise 2.
        draws: the number of draws. By default 2,000, or as few as 100 for very many tasks.
        max_steps: the iteration limit of Adam, which stops earlier if the ELBO converges.
        batch: the number of tasks in a minibatch. With over three times this many tasks, each step uses one
            minibatch. By default 1,024, or 16,384 on a GPU.
    """

    max_steps: int = 5000
    default_draw_count: ClassVar[int] = 2000

    def run(
        self, problem: Problem, rng: np.random.Generator, progress: Progress, processes: ProcessGroup = SINGLE_PROCESS
    ) -> Result:
        """Return draws from the Gaussian that maximizes the ELBO of `problem`."""
        batches = Minibatches.from_problem(problem, self.batch_size, rng, processes)
        draw_count = self.count_draws(batches.full_problem.tasks)
        has_parameters = problem.structure.marginal_latent_count > 0
        precompile_programs(batches, draw_count)
        if has_parameters:
            _precompile_adam_steps(batches)
        optimum = find_optimum(
            batches,
            rng,
            progress,
            include_hyperprior=True,
            start_count=self.starts,
            max_steps=_MAX_MODE_SEARCH_STEPS,
            select_by_mass=True,
        )
        if has_parameters:
            guide = _maximize_elbo(batches, optimum, self.max_steps, rng, progress)
        else:
            guide = _FittedGuide(optimum.laplace.mode, optimum.laplace.covariance_factor, converged=True)
        result = build_result(
            batches,
            optimum,
            rng,
            progress,
            mean=guide.mean,
            covariance_factor=guide.covariance_factor,
            draw_count=draw_count,
            include_hyperprior=True,
        )
        findings = result.findings
        if not guide.converged:
            message = f"The ELBO was still rising after {self.max_steps} steps."
            findings += (Finding("failure", "elbo", message, "Raise max_steps=."),)
        assert result.log_importance_ratio is not None
        pareto_k = estimate_pareto_k(result.log_importance_ratio)
        if pareto_k > MAX_PARETO_K:
            message = (
                f"A Gaussian fits this posterior poorly (Pareto k {pareto_k:.2f}, above {MAX_PARETO_K}), "
                "so intervals may be too narrow."
            )
            findings += (Finding("failure", "approximation", message, "Use " + METHOD_NUTS + "."),)
        return replace(result, findings=findings, metrics=result.metrics | {"pareto_k": pareto_k})


class _FittedGuide(NamedTuple):
    mean: np.ndarray
    covariance_factor: np.ndarray
    converged: bool


class _AdamResult(NamedTuple):
    state: Any
    #: The negative ELBO at each step.
    losses: Any
    #: The guide after the last step, in whitened coordinates.
    mean: Any
    covariance_factor: Any


def _maximize_elbo(
    batches: Minibatches, optimum: Optimum, max_steps: int, rng: np.random.Generator, progress: Progress
) -> _FittedGuide:
    """Return the guide averaged over the last window of steps, starting from the Laplace approximation of `optimum`."""
    mode = optimum.laplace.mode
    laplace_factor = optimum.laplace.covariance_factor
    rng = batches.processes.spawn_local_rng(rng)
    state = _initialize_adam(np.zeros(len(mode)))
    learning_rates = list(_LEARNING_RATES)
    previous_loss = None
    batch_cycle = cycle(zip(batches.problems, optimum.batch_options, strict=True))
    window_size = _STEPS_PER_CALL * _CALLS_PER_WINDOW
    with progress.stage("Fitting the approximation", len(learning_rates)):
        for _ in range(0, max_steps, window_size):
            window = []
            for key in make_keys(rng, _CALLS_PER_WINDOW):
                # Each process takes steps on one of its minibatches, and then the processes average their states.
                problem, options = next(batch_cycle)
                local_result = _run_adam_steps(problem, options, mode, laplace_factor, learning_rates[0], state, key)
                result = batches.processes.all_mean(local_result)
                state = result.state
                window.append(result._replace(state=None))
            losses = np.concatenate([result.losses for result in window])
            loss = losses.mean()
            standard_error = losses.std() / np.sqrt(window_size)
            if previous_loss is not None and loss > previous_loss - standard_error:
                learning_rates.pop(0)
                progress.advance()
                if not learning_rates:
                    break
            previous_loss = loss
    mean = np.mean([result.mean for result in window], axis=0)
    factor = np.mean([result.covariance_factor for result in window], axis=0)
    return _FittedGuide(mode + laplace_factor @ mean, laplace_factor @ factor, converged=not learning_rates)


def _precompile_adam_steps(batches: Minibatches) -> None:
    """Start compiling the call of `_run_adam_steps` in `_maximize_elbo`."""
    mode = np.zeros(batches.full_problem.structure.marginal_latent_count)
    options = batches.build_options(include_hyperprior=True)
    (key,) = make_keys(np.random.default_rng(0), 1)
    state = _initialize_adam(mode)
    _run_adam_steps.precompile(batches.problems[0], options, mode, np.diag(mode), _LEARNING_RATES[0], state, key)


class _PathDerivativeNormal(dist.MultivariateNormal):
    """Drops the score term of the ELBO's gradient, which has expectation zero (Roeder, Wu and Duvenaud, 2017)."""

    def log_prob(self, value: Any) -> Any:
        """Return the log density at `value`, with no gradient with respect to the parameters."""
        loc, scale_tril = jax.lax.stop_gradient((self.loc, self.scale_tril))
        return dist.MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False).log_prob(value)


def _build_covariance_factor(parameters: dict[str, Array]) -> Array:
    off_diagonal = parameters["off_diagonal"]
    dimension = len(off_diagonal)
    # The division keeps the total noise that Adam adds to a row independent of the dimension.
    unit_triangular = jnp.eye(dimension) + jnp.tril(off_diagonal, -1) / dimension**0.5
    return jnp.exp(parameters["log_sd"])[:, None] * unit_triangular


@jit_to_numpy
def _initialize_adam(zeros: Array) -> Any:
    return Adam(0.0).init({"loc": zeros, "log_sd": zeros, "off_diagonal": jnp.diag(zeros)})


@jit_to_numpy
def _run_adam_steps(
    problem: Problem,
    options: ObjectiveOptions,
    mode: Array,
    laplace_factor: Array,
    learning_rate: Array,
    state: Any,
    key: Array,
) -> _AdamResult:
    """Return the result of `_STEPS_PER_CALL` steps, in coordinates that whiten the Laplace approximation."""
    adam = Adam(lambda _: learning_rate, b2=0.99)

    def model() -> None:
        whitened = numpyro.sample("white", dist.ImproperUniform(dist.constraints.real_vector, (), mode.shape))
        numpyro.factor("posterior", compute_marginal_log_density(problem, mode + laplace_factor @ whitened, options))

    def take_step(state: Any, key: Array) -> tuple[Any, Array]:
        def compute_loss(parameters: dict[str, Array]) -> tuple[Array, None]:
            def guide() -> None:
                factor = _build_covariance_factor(parameters)
                numpyro.sample(
                    "white", _PathDerivativeNormal(parameters["loc"], scale_tril=factor, validate_args=False)
                )

            return Trace_ELBO(_PARTICLE_COUNT, vectorize_particles=False).loss(key, {}, model, guide), None

        (loss, _), state = adam.eval_and_stable_update(compute_loss, state)
        return state, loss

    state, losses = jax.lax.scan(take_step, state, jax.random.split(wrap_key(key), _STEPS_PER_CALL))
    parameters = adam.get_params(state)
    return _AdamResult(state, losses, parameters["loc"], _build_covariance_factor(parameters))
