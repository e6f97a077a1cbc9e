"""The pointwise log likelihood of rows and of tasks, for leave-one-out cross-validation.

With phi the population's parameters, a task's likelihood is p(y_t | phi) and a row's is p(y_t | phi) / p(y_t without
the row | phi). The task's coefficients, its label, and the mean of a cluster that holds only this task are
marginalized: conditioning on them would give small tasks importance weights of very high variance. In a Markov field,
the other tasks' values are also marginalized for Gaussian targets, and are otherwise included in phi.
"""

import tempfile
import threading
from collections.abc import Callable, Iterator

import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from taskzoo.inference.density.integrals.markov_field import compute_cavity_distribution
from taskzoo.inference.density.integrals.tasks import get_candidate_clusters, marginalize_tasks
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.diagnostics.psis import make_tie_breakers
from taskzoo.inference.draws import Draws
from taskzoo.inference.runtime.parallel import map_draws
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.runtime.random import make_keys, wrap_key
from taskzoo.models.weights import encode_one_hot

#: The maximum number of draws x units in one chunk of draws or block of units.
_MAX_BLOCK_ELEMENTS = 2**22
_MAX_DRAWS_PER_CHUNK = 25
#: A larger log likelihood matrix is buffered in a temporary file.
_MAX_BYTES_IN_MEMORY = 2**27
_BYTES_PER_ELEMENT = 8


def compute_pointwise_log_likelihood(
    problem: Problem, draw_and_key: tuple[Draws, Array], *, unit: str, training_problem: Problem | None = None
) -> Float[Array, " unit"]:
    """Return the log likelihood of each `unit` ("row" or "task") of `problem` under one draw, in standardized units.

    `training_problem` is the problem that the draw was sampled from, if rows of `problem` were masked in it.
    `draw_and_key` holds the draw, and the PRNG key data for its importance sampling.
    """
    draw, key = draw_and_key
    one_hot = encode_one_hot(draw.labels, problem.structure.max_clusters)
    get_candidates = get_candidate_clusters(draw, one_hot.sum(0) - one_hot, problem.n_tasks)
    cavity = None
    if problem.structure.has_field and problem.is_conjugate:
        cavity = compute_cavity_distribution(training_problem or problem, draw.global_latents, draw.task_latents)
    integral = marginalize_tasks(
        problem,
        draw.global_latents,
        lambda distribution: cavity or get_candidates(distribution),
        None if problem.is_conjugate else wrap_key(key),
        task_latents=draw.task_latents if unit == "row" else None,
        retained=None if problem.is_conjugate or training_problem else draw,
    )
    if unit == "task":
        return integral.log_evidence
    return optimization_barrier(integral.row_log_densities).ravel()[problem.rows.flat_row_index]


def get_draw_chunk_size(problem: Problem) -> int:
    """Return the number of draws to evaluate in one call, given the number of rows of `problem`."""
    return int(np.clip(_MAX_BLOCK_ELEMENTS // max(problem.rows.y.size, 1), 1, _MAX_DRAWS_PER_CHUNK))


def compute_log_jacobian(problem: Problem, unit: str, log_scale: float) -> float | np.ndarray:
    """Return the log Jacobian, for each `unit` of `problem`, of dividing the target by exp(`log_scale`)."""
    return log_scale * np.asarray(problem.rows.row_counts) if unit == "task" else log_scale


def _stream_log_likelihood(
    problem: Problem,
    draws: Draws,
    unit: str,
    log_scale: float,
    progress: Progress,
    write_chunk: Callable[[int, Float[np.ndarray, "draw unit"]], None],
) -> None:
    """Call `write_chunk(first_draw, log_likelihood)`, in the target's units, for each chunk from worker threads."""
    draw_count = len(draws.coef)
    log_jacobian = compute_log_jacobian(problem, unit, log_scale)
    keys = make_keys(np.random.default_rng(0), draw_count)
    with progress.stage(f"Scoring {unit}s", draw_count, delay=5):
        map_draws(
            compute_pointwise_log_likelihood,
            problem,
            (draws, keys),
            chunk=get_draw_chunk_size(problem),
            out=lambda first_draw, log_likelihood: write_chunk(first_draw, log_likelihood - log_jacobian),
            progress=progress,
            unit=unit,
        )


def _count_units(problem: Problem, unit: str) -> int:
    return problem.n_tasks if unit == "task" else len(problem.rows.flat_row_index)


def compute_log_likelihood_matrix(
    problem: Problem, draws: Draws, unit: str, log_scale: float, progress: Progress
) -> Float[np.ndarray, "draw unit"]:
    """Return the log likelihood of each `unit` of `problem` under `draws`, with ties broken as ArviZ's PSIS needs.

    `log_scale` is the log of the scale that standardized the target.
    `progress` shows the stage.
    """
    matrix = np.empty((len(draws.coef), _count_units(problem, unit)))
    tie_breakers = make_tie_breakers(len(draws.coef))[:, None]

    def write_chunk(first_draw: int, log_likelihood: np.ndarray) -> None:
        chunk = slice(first_draw, first_draw + len(log_likelihood))
        offsets: np.ndarray = tie_breakers[chunk]
        destination: np.ndarray = matrix[chunk]
        np.add(log_likelihood, offsets, out=destination)

    _stream_log_likelihood(problem, draws, unit, log_scale, progress, write_chunk)
    return matrix


def iterate_log_likelihood_blocks(
    problem: Problem, draws: Draws, unit: str, log_scale: float, progress: Progress
) -> Iterator[Float[np.ndarray, "draw unit"]]:
    """Yield the matrix of `compute_log_likelihood_matrix`, without tie breakers, in blocks of consecutive columns.

    `problem`, `draws`, `unit`, `log_scale` and `progress` are as in that function.
    """
    draw_count = len(draws.coef)
    unit_count = _count_units(problem, unit)
    block_width = max(_MAX_BLOCK_ELEMENTS // draw_count, 1)
    block_starts = range(0, unit_count, block_width)
    write_lock = threading.Lock()
    with tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as buffer:

        def write_chunk(first_draw: int, log_likelihood: np.ndarray) -> None:
            with write_lock:
                for first_unit in block_starts:
                    block = log_likelihood[:, first_unit : first_unit + block_width]
                    buffer.seek(_BYTES_PER_ELEMENT * (first_unit * draw_count + first_draw * block.shape[1]))
                    buffer.write(block.tobytes())

        if _BYTES_PER_ELEMENT * draw_count * unit_count > _MAX_BYTES_IN_MEMORY:
            buffer.rollover()
        _stream_log_likelihood(problem, draws, unit, log_scale, progress, write_chunk)
        buffer.seek(0)
        for first_unit in block_starts:
            byte_count = _BYTES_PER_ELEMENT * draw_count * min(block_width, unit_count - first_unit)
            yield np.frombuffer(buffer.read(byte_count)).reshape(draw_count, -1)
