"""Multi-task local linear regression: each query point is a task, with a penalty on differences of adjacent outputs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from taskzoo.models.averaging.cross_validation import Loss, make_training_mask, select_penalty, split_folds
from taskzoo.models.averaging.laplacian_penalty import LaplacianPenalty
from taskzoo.models.averaging.local_planes import Neighborhoods
from taskzoo.models.averaging.parsing import LabeledArray, argsort_rows, parse_penalty, require_row_count
from taskzoo.models.averaging.query_points import QueryPoints
from taskzoo.models.checks import require_integer
from taskzoo.models.scaling import compute_center_and_scale
from taskzoo.models.similarity import Similarity

#: The maximum number of test rows in a fold when `neighbours` and `tikhonov` are selected.
_MAX_TEST_ROWS = 400


@dataclass(frozen=True, eq=False)
class LocalLinearFit:
    """A plane at each query point, in the user's units.

    Attributes:
        values: [query, output], or a Series if the target is a vector. For a grid, the index holds the coordinates.
        slopes: [query, input, output].
        roughness: the mean distance between the outputs of adjacent points, weighted by their absolute similarity.
        neighbours, tikhonov, strength: the settings used.
    """

    values: pd.Series | pd.DataFrame
    slopes: np.ndarray = field(repr=False)
    roughness: float
    neighbours: int
    tikhonov: float
    strength: float
    _inputs: LabeledArray = field(repr=False)
    _outputs: LabeledArray = field(repr=False)
    _queries: QueryPoints = field(repr=False)
    _input_scale: np.ndarray = field(repr=False)

    def predict(self, X: Any) -> pd.Series | pd.DataFrame:
        """Return the outputs at the rows of `X`.

        A grid is interpolated and extrapolated linearly. Otherwise the nearest query point's plane is evaluated.
        """
        inputs = self._inputs.parse_like(X, "X")
        values = self.values.to_numpy().reshape(len(self.values), -1)
        predictions = _interpolate_planes(self._queries, self._input_scale, values, self.slopes, inputs.values)
        return self._outputs.attach_labels(predictions, inputs.index)


def local_linear(
    X: Any,
    y: Any,
    at: Any = None,
    *,
    grid: Any = None,
    similarity: Any = None,
    neighbours: int | str = "cv",
    tikhonov: float | str = "cv",
    strength: float | str = "cv",
    standardize: bool = True,
    seed: int = 0,
) -> LocalLinearFit:
    """Return a plane f_t through the rows nearest to each query point z_t. The values and slopes jointly minimize

        sum_ti (y_i - f_t(x_i))^2 + tikhonov sum_t |slopes_t - global slopes|^2
            + (strength / 2) sum_rs A_rs (f_r(z_r) - f_s(z_s))^2.

    Args:
        X: [row, input], or a vector.
        y: [row, output], or a vector.
        at: [query, input], the query points.
        grid: instead of `at`, one axis for all inputs, or a list or mapping with an axis for each. An axis is an
            increasing array, or a number of equally spaced points over the input's range.
        similarity: the matrix A between query points. The default is 1 between adjacent grid points along each axis,
            or, with `at`, from each point to its 2 x inputs nearest neighbors.
        neighbours: the number of rows in each neighborhood.
        tikhonov: the weight of the penalty toward the least-squares slopes of all rows.
        strength: the weight of the output penalty. Zero gives ordinary local linear regression.
        standardize: whether distances and slopes are measured in standard deviations of the inputs.
        seed: the random seed of the folds for "cv", which selects `neighbours` and `tikhonov` before `strength`.
    """
    is_cross_validated = isinstance(neighbours, str) and neighbours == "cv"
    neighbor_count = None if is_cross_validated else require_integer("neighbours", neighbours, 1)
    selected_tikhonov = parse_penalty(tikhonov, "tikhonov")
    selected_strength = parse_penalty(strength, "strength")
    inputs = LabeledArray.from_value(X, "x")
    outputs = LabeledArray.from_value(y, "y")
    require_row_count("y", len(outputs.index), len(inputs.index))
    queries = QueryPoints.from_arguments(at, grid, inputs)
    # Sorting makes tie-breaking independent of row order. Ties in distance are common in designed experiments.
    order = argsort_rows(inputs.values, outputs.values)
    x = inputs.values[order]
    input_scale = np.ones(x.shape[1])
    if standardize:
        _, input_scale = compute_center_and_scale(x)
    similarity = Similarity.from_value(queries.build_adjacency(input_scale) if similarity is None else similarity)
    penalty = LaplacianPenalty.from_similarity(similarity, queries.index, "query point")
    problem = _LocalProblem(x, outputs.values[order], queries, input_scale, penalty)
    if neighbor_count is None or selected_tikhonov is None:
        _, neighbor_count, selected_tikhonov = problem.select_neighborhood(neighbor_count, selected_tikhonov, seed)
    neighborhoods = problem.build_neighborhoods(slice(None), queries.values, neighbor_count)
    planes = neighborhoods.fit_planes(selected_tikhonov)
    if selected_strength is None:
        fold_losses = problem.build_strength_losses(neighborhoods, selected_tikhonov, seed)
        selected_strength = select_penalty(fold_losses, 2 * planes.precision.mean() / penalty.mean_degree)
    values = penalty.shrink_values(planes.precision, planes.values, selected_strength / 2)
    slopes = planes.compute_slopes(values) / input_scale[:, None]
    return LocalLinearFit(
        values=outputs.attach_labels(values, queries.index),
        slopes=slopes,
        roughness=_compute_roughness(values, penalty),
        neighbours=neighborhoods.neighbor_count,
        tikhonov=selected_tikhonov,
        strength=selected_strength,
        _inputs=inputs,
        _outputs=outputs,
        _queries=queries,
        _input_scale=input_scale,
    )


class _Trial(NamedTuple):
    """Candidate settings, ordered by their cross-validation loss."""

    loss: float
    neighbor_count: int
    tikhonov: float


@dataclass(frozen=True, eq=False)
class _LocalProblem:
    x: np.ndarray
    y: np.ndarray
    queries: QueryPoints
    input_scale: np.ndarray
    penalty: LaplacianPenalty

    def build_neighborhoods(self, rows: np.ndarray | slice, points: np.ndarray, neighbor_count: int) -> Neighborhoods:
        """Return the neighborhoods of `points`, each of `neighbor_count` rows from the subset `rows`."""
        scaled_x = self.x[rows] / self.input_scale
        return Neighborhoods.from_rows(scaled_x, self.y[rows], points / self.input_scale, neighbor_count)

    def select_neighborhood(self, neighbor_count: int | None, tikhonov: float | None, seed: int) -> _Trial:
        """Return the settings whose single-task planes have the minimum error on the folds drawn from `seed`.

        Of `neighbor_count` and `tikhonov`, only those that are None are searched.
        """
        folds = split_folds(self.x, None, seed)
        _, target_scale = compute_center_and_scale(self.y)

        def build_fold_loss(test_rows: np.ndarray, count: int) -> Loss:
            mask = make_training_mask(test_rows, len(self.x))
            test_rows = test_rows[:_MAX_TEST_ROWS]
            neighborhoods = self.build_neighborhoods(mask, self.x[test_rows], count)
            test_y = self.y[test_rows]

            def compute_loss(tikhonov: float) -> float:
                residuals = neighborhoods.fit_planes(tikhonov).values - test_y
                return np.square(residuals / target_scale).sum()

            return compute_loss

        default_counts = (len(self.input_scale) + 1) * 2 ** np.arange(1, 8)
        candidate_counts = np.unique(np.minimum(default_counts, len(self.x))).tolist()
        sample_rows = folds[0][:_MAX_TEST_ROWS]
        trials: list[_Trial] = []
        for count in candidate_counts if neighbor_count is None else [neighbor_count]:
            fold_losses = [build_fold_loss(test_rows, count) for test_rows in folds]
            trial_tikhonov = tikhonov
            if trial_tikhonov is None:
                eigenvalues = self.build_neighborhoods(slice(None), self.x[sample_rows], count).eigenvalues
                trial_tikhonov = select_penalty(fold_losses, eigenvalues.mean() or 1.0)
            trials.append(_Trial(sum(fold_loss(trial_tikhonov) for fold_loss in fold_losses), count, trial_tikhonov))
            # Stop after two trials without improvement.
            if len(trials) - trials.index(min(trials)) > 2:
                break
        return min(trials)

    def build_strength_losses(self, neighborhoods: Neighborhoods, tikhonov: float, seed: int) -> list[Loss]:
        """Return the loss of each fold drawn from `seed` as a function of the strength, for a fixed `tikhonov`.

        Only rows within the radius of their nearest query point in `neighborhoods` are scored, because the
        predictions for other rows are extrapolations.
        """
        distance, nearest = KDTree(self.queries.values / self.input_scale).query(self.x / self.input_scale)
        is_covered = distance <= neighborhoods.radius[nearest] * (1 + 1e-9)
        _, target_scale = compute_center_and_scale(self.y)

        def build_fold_loss(test_rows: np.ndarray) -> Loss:
            mask = make_training_mask(test_rows, len(self.x))
            fold_neighborhoods = self.build_neighborhoods(mask, self.queries.values, neighborhoods.neighbor_count)
            planes = fold_neighborhoods.fit_planes(tikhonov)
            test_rows = test_rows[is_covered[test_rows]]
            test_x = self.x[test_rows]
            test_y = self.y[test_rows]

            def compute_loss(strength: float) -> float:
                values = self.penalty.shrink_values(planes.precision, planes.values, strength / 2)
                scaled_slopes = planes.compute_slopes(values)
                slopes = scaled_slopes / self.input_scale[:, None]
                fitted = _interpolate_planes(self.queries, self.input_scale, values, slopes, test_x, nearest[test_rows])
                residuals = (fitted - test_y) / target_scale
                return np.square(residuals).sum()

            return compute_loss

        folds = split_folds(self.x, None, seed)
        return [build_fold_loss(test_rows) for test_rows in folds if is_covered[test_rows].any()]


def _interpolate_planes(
    queries: QueryPoints,
    input_scale: np.ndarray,
    values: np.ndarray,
    slopes: np.ndarray,
    x: np.ndarray,
    nearest: np.ndarray | None = None,
) -> np.ndarray:
    """Return the outputs at `x`. `nearest` is the index of each row's nearest query point, if already known."""
    if queries.axes is not None:
        from scipy.interpolate import RegularGridInterpolator

        grid_values = values.reshape(*map(len, queries.axes), -1)
        return RegularGridInterpolator(queries.axes, grid_values, bounds_error=False, fill_value=None)(x)
    if nearest is None:
        _, nearest = KDTree(queries.values / input_scale).query(x / input_scale)
    offsets = x - queries.values[nearest]
    return values[nearest] + (offsets[:, None] @ slopes[nearest])[:, 0]


def _compute_roughness(values: np.ndarray, penalty: LaplacianPenalty) -> float:
    edges = sparse.triu(penalty.matrix, 1, format="coo")
    distances = np.linalg.norm(values[edges.row] - values[edges.col], axis=1)
    return float(np.average(distances, weights=np.abs(edges.data))) if edges.nnz else 0.0
