"""Estimates of the memory that a fit needs, checked before anything is compiled."""

import numpy as np

from taskzoo.datasets.limits import require_memory
from taskzoo.inference.density.row_blocks import is_wide_data
from taskzoo.inference.density.structure import ModelStructure
from taskzoo.models.law import Tasks
from taskzoo.models.standardized import StandardizedData

#: Matrices per task that a gradient stores, in addition to the copies that `require_memory` allows for.
_GRADIENT_MATRICES_PER_TASK = 4
FEWER_PARAMETERS = 'fewer inputs or clusters, covariance="diagonal", or a prior with a rank'


def require_fit_memory(
    data: StandardizedData, structure: ModelStructure, draw_count: int, tasks_per_gradient: int, is_conjugate: bool
) -> None:
    """Raise `MemoryError` if fitting a model with `structure` to `data` would exceed the memory limit.

    One gradient evaluates `tasks_per_gradient` tasks. `draw_count` and `is_conjugate` go to `require_draw_memory`.
    """
    input_count = data.x.shape[1]
    column_count = input_count + data.shared_x.shape[1]
    max_row_count = int(np.bincount(data.task_index).max(initial=0))
    potential_size = column_count * (max_row_count if is_wide_data(input_count, max_row_count) else column_count)
    covariance_count = structure.max_clusters if structure.layout.cluster_latent_indices else 1
    message_size = covariance_count * (structure.base_rank + 1) ** 2 + structure.max_clusters * data.tasks.n_inputs
    gradient_size = _GRADIENT_MATRICES_PER_TASK * tasks_per_gradient * (potential_size + message_size)
    element_count = data.tasks.n_tasks * potential_size + gradient_size
    require_memory(element_count, "The tasks' matrices", "Use fewer inputs, shared inputs or clusters.")
    require_draw_memory(data.tasks, structure, draw_count, is_conjugate)


def require_draw_memory(tasks: Tasks, structure: ModelStructure, draw_count: int, is_conjugate: bool) -> None:
    """Raise `MemoryError` if `draw_count` draws of a model with `structure` for `tasks` would exceed the limit.

    If the likelihood `is_conjugate`, a draw stores only the factor scores among each task's random effects.
    """
    layout = structure.layout
    population_size = layout.global_count + structure.max_clusters * tasks.n_inputs + structure.covariance_factor_size
    require_memory(
        draw_count * population_size,
        "The draws of the population",
        f"Pass fewer draws= to the method, or use {FEWER_PARAMETERS}.",
    )
    stored_effect_count = structure.effect_factor_count if is_conjugate else structure.effect_rank
    task_size = tasks.n_inputs + 1 + layout.task_latent_count + stored_effect_count
    require_memory(
        draw_count * tasks.n_tasks * task_size,
        "The draws of the tasks",
        "Pass fewer draws= to the method. tz.SVI() and tz.EmpiricalBayes() store fewer by default.",
    )
