"""The sign convention for vectors that are identified only up to sign."""

import numpy as np
from jaxtyping import Float


def make_largest_entry_positive(rows: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "row column"]:
    """Return `rows`, each with the sign that makes its entry of largest magnitude positive."""
    largest = np.take_along_axis(rows, np.abs(rows).argmax(1)[:, None], 1)
    return rows * np.where(largest < 0, -1, 1)
