"""Ranking fits by how well they predict."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError
from taskzoo.inference.findings import ConvergenceWarning
from taskzoo.inference.fits.base import Fit


def check_comparable(fits: Mapping[Any, Fit]) -> None:
    """Raise an error unless `fits` maps names to two or more fits of the same rows, with scores of the same type."""
    if not isinstance(fits, Mapping) or len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise TypeError('Give two or more fits by name, such as {"pooled": a, "shared": b}.')
    (first_name, first), *others = fits.items()
    for name, other in others:
        if not (
            np.array_equal(first.data.y, other.data.y)
            and np.array_equal(first.data.task_index, other.data.task_index)
            and first.data.tasks.equals(other.data.tasks)
        ):
            raise DataError(f"{first_name!r} and {name!r} were fitted to different rows, tasks or targets.")
        if first.likelihood.is_conjugate != other.likelihood.is_conjugate:
            raise DataError(f"One of {first_name!r} and {name!r} scores densities and the other probabilities.")


def compare(fits: Mapping[Any, Fit], unit: str = "row", *, folds: Any = None, seed: int = 0) -> pd.DataFrame:
    """Return the table of `az.compare`, best first, with stacking weights and each fit's `ok`.

    Args:
        fits: two or more fits of the same rows, by name.
        unit: "row" to rank by predictions of another row of a known task, or "task" by those of a new task.
        folds: if given, score by `kfold` on these folds, the same for all fits, instead of by `loo`.
        seed: fixes the folds and the refits.
    """
    from arviz_stats import compare as compare_scores

    check_comparable(fits)
    scores = {}
    for name, fit in fits.items():
        if folds is not None:
            scores[name] = fit.kfold(unit, folds, seed=seed)
            continue
        scores[name], messages = fit._compute_loo(unit, None)
        for message in messages:
            warnings.warn(message + f" (Fit: {name!r})", stacklevel=2)
    table = compare_scores(scores, method="pseudo-BMA", round_to="none")
    # Stacking exponentiates the scores, and those of tasks would underflow. A common shift changes no weight.
    max_scores = np.max([score.elpd_i for score in scores.values()], axis=0)
    shifted = {name: replace(score, elpd_i=score.elpd_i - max_scores) for name, score in scores.items()}
    table["weight"] = compare_scores(shifted, method="stacking", round_to="none")["weight"].round(10).abs()
    has_failed_fold = {name: folds is not None and score.warning for name, score in scores.items()}
    table["ok"] = pd.Series({name: fit.diagnose().ok and not has_failed_fold[name] for name, fit in fits.items()})
    if not table["ok"].all():
        failed_names = ", ".join(map(repr, table.index[~table["ok"]]))
        warnings.warn(f"Inference is doubtful for {failed_names}; see diagnose().", ConvergenceWarning, stacklevel=2)
    return table
