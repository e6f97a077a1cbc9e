"""The map between raw units and the standardized scale on which priors are specified."""

from dataclasses import dataclass

import numpy as np

from taskzoo.datasets import DataError, TaskData


def compute_center_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of `values` over axis 0. A constant column gets the scale 1."""
    mean, variance = _compute_moments(values)
    return mean, _compute_scale(variance)


def _compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of `values` over axis 0. Those of a constant column have no rounding error."""
    if len(values) == 0:
        return np.zeros(values.shape[1:]), np.zeros(values.shape[1:])
    is_constant = (values == values[0]).all(0)
    mean = values.mean(0)
    variance = values.var(0)
    return np.where(is_constant, values[0], mean), np.where(is_constant, 0.0, variance)


def _compute_scale(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.where(variance > 0, variance, 1.0))


@dataclass(frozen=True)
class ColumnScaler:
    """The map standardized = (raw - center) / scale, for each column in `names`."""

    names: tuple[str, ...]
    center: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def from_values(cls, names: tuple[str, ...], values: np.ndarray) -> ColumnScaler:
        """Return the scaler that standardizes the columns `names` of `values`, or the identity if it has no rows."""
        return cls.from_moments(names, *_compute_moments(values))

    @classmethod
    def from_moments(cls, names: tuple[str, ...], mean: np.ndarray, variance: np.ndarray) -> ColumnScaler:
        """Return the scaler for the columns `names` with `mean` and `variance`. A variance of 0 gives the scale 1."""
        return cls(names, center=tuple(mean.tolist()), scale=tuple(_compute_scale(variance).tolist()))

    def standardize(self, values: np.ndarray) -> np.ndarray:
        """Return the raw `values` on the standardized scale."""
        return (values - np.array(self.center)) / np.array(self.scale)

    def build_raw_matrix(self) -> np.ndarray:
        """Return the matrix that maps an intercept and slopes on standardized columns to those on raw columns."""
        scale = np.array(self.scale)
        matrix = np.diag(np.r_[1.0, 1 / scale])
        matrix[0, 1:] = -np.array(self.center) / scale
        return matrix


@dataclass(frozen=True)
class Scaling:
    """A fit's frozen scaling. Pass it as `Model(..., standardize=fit.scaling)` to reuse it.

    The raw linear predictor is `center + scale * eta`, where `eta` is the standardized linear predictor.
    """

    inputs: ColumnScaler
    shared: ColumnScaler
    features: ColumnScaler
    likelihood: str
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_data(cls, data: TaskData, likelihood: str, link_scaling: tuple[float, float] | None) -> Scaling:
        """Return the scaling that standardizes `data` for the likelihood named `likelihood`.

        `link_scaling` is the center and scale of the linear predictor. If it is None, the scaling is the identity.
        """
        rows = slice(0 if link_scaling is None else None)
        center, scale = link_scaling or (0.0, 1.0)
        return cls(
            inputs=ColumnScaler.from_values(data.inputs[1:], data.x[rows, 1:]),
            shared=ColumnScaler.from_values(data.shared, data.shared_x[rows]),
            features=ColumnScaler.from_values(data.task_features, data.features[rows]),
            likelihood=likelihood,
            center=center,
            scale=scale,
        )

    @property
    def rescales_data(self) -> bool:
        """Whether the standardized scale differs from the raw scale."""
        scalers = (self.inputs, self.shared, self.features, ColumnScaler((), (self.center,), (self.scale,)))
        return any(set(scaler.center) - {0} or set(scaler.scale) - {1} for scaler in scalers)

    def unstandardize_shared(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset of every task's raw intercept, and the shared inputs' `coefficients` in raw units.

        The last axis of `coefficients` indexes the shared inputs, and that of the offset has size 1. The offset
        undoes the centering of both the linear predictor and the shared inputs.
        """
        slope_columns = self.shared.build_raw_matrix()[:, 1:]
        scaled = self.scale * coefficients
        raw = scaled @ slope_columns.T
        return self.center + raw[..., :1], raw[..., 1:]

    def check_compatible(self, data: TaskData, likelihood: str) -> Scaling:
        """Return this scaling. Raise `DataError` unless it is for the columns of `data` and for `likelihood`."""
        for role, expected, actual in [
            ("inputs", self.inputs.names, data.inputs[1:]),
            ("shared inputs", self.shared.names, data.shared),
            ("task features", self.features.names, data.task_features),
            ("likelihood", self.likelihood, likelihood),
        ]:
            if expected != actual:
                raise DataError(f"The frozen scaling is for the {role} {expected}, but this fit has {actual}.")
        return self
