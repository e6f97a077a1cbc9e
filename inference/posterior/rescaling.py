"""The map from standardized coefficients to raw units."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from taskzoo.inference.posterior.alignment import align_linear, align_tanh
from taskzoo.inference.result.population import PopulationParameters, transform_vectors
from taskzoo.models.model import Model


@dataclass(frozen=True, eq=False)
class RawScaleTransform:
    """For each draw, the affine map: raw coefficients = `matrix` @ standardized coefficients + `offset`."""

    matrix: Float[np.ndarray, "#draw input input"]
    offset: Float[np.ndarray, "draw input"]
    #: The coefficients of the shared inputs and the weights of the hidden layer, in raw units.
    shared: Float[np.ndarray, "draw shared"]
    hidden: Float[np.ndarray, "draw unit input"] | None
    #: The factor of `matrix` that aligns hidden units across draws.
    alignment: Float[np.ndarray, "#draw input input"]

    @classmethod
    def from_population(
        cls, model: Model, population: PopulationParameters, reference: PopulationParameters
    ) -> RawScaleTransform:
        """Return the transform for the draws `population` of `model`, with hidden units aligned to `reference`."""
        scaling = model.scaling
        intercept_offset, shared = scaling.unstandardize_shared(population.shared)
        raw_matrix = scaling.inputs.build_raw_matrix()
        alignment_count = 1 if model.hidden is None else len(population.shared)
        alignment = np.tile(np.eye(population.mean.shape[1]), (alignment_count, 1, 1))
        if model.hidden is None or population.hidden is None:
            matrix = raw_matrix[None]
            hidden = None
        else:
            align_units = align_linear if model.hidden.is_linear else align_tanh
            weights, alignment[:, 1:, 1:] = align_units(population.hidden, reference)
            matrix = alignment.copy()
            hidden = weights @ raw_matrix.T
            if model.hidden.is_linear:
                # Centering the inputs gives the units a bias, which belongs to the intercept at raw input zero.
                matrix[:, :1] += hidden[:, None, :, 0] @ alignment[:, 1:]
                hidden[..., 0] = 0
        offset = intercept_offset * np.eye(1, matrix.shape[1])
        return cls(matrix=scaling.scale * matrix, offset=offset, shared=shared, hidden=hidden, alignment=alignment)

    def transform_differences(self, values: Float[np.ndarray, "draw n input"]) -> Float[np.ndarray, "draw n input"]:
        """Return `values`, which are differences of standardized coefficients, in raw units."""
        return transform_vectors(values, self.matrix)

    def transform_coefficients(self, values: Float[np.ndarray, "draw n input"]) -> Float[np.ndarray, "draw n input"]:
        """Return the standardized coefficients `values` in raw units."""
        differences = self.transform_differences(values)
        offset = self.offset[:, None]
        return differences + offset

    def take(self, draw_indices: np.ndarray) -> RawScaleTransform:
        """Return the transform for the draws at `draw_indices`."""
        return RawScaleTransform(
            *(array if array is None or len(array) == 1 else array[draw_indices] for array in vars(self).values())
        )
