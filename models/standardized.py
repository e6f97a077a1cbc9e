"""Data on the standardized scale."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from taskzoo.models.field import Links
from taskzoo.models.law import Tasks


@dataclass(frozen=True, eq=False)
class StandardizedData:
    """Data on the standardized scale, with rows in their original order."""

    x: Float[np.ndarray, "row input"]
    shared_x: Float[np.ndarray, "row shared"]
    y: Float[np.ndarray, " row"]
    #: The number of trials, the exposure or the known noise standard deviation.
    row_parameter: Float[np.ndarray, " row"]
    task_index: np.ndarray
    tasks: Tasks
    #: Each task's true row count, if the rows are pseudo-observations with the same sufficient statistics.
    row_counts: np.ndarray | None = None

    @property
    def n_rows(self) -> int:
        return len(self.y) if self.row_counts is None else int(self.row_counts.sum())

    def with_graph(self, links: Links | None) -> StandardizedData:
        """Return a copy whose `tasks` have the graph `links`."""
        return replace(self, tasks=replace(self.tasks, links=links))
