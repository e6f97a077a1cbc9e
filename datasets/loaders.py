"""Public multi-task data sets by name, as tables or as `TaskData` with default column roles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from taskzoo.datasets import originals
from taskzoo.datasets.errors import DataError, suggest_name
from taskzoo.datasets.task_data import TaskData


@dataclass(frozen=True)
class _DataSet:
    read_table: Callable[[], pd.DataFrame]
    target: str | None
    inputs: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    task_features: tuple[str, ...] = ()
    preprocess: Callable[[pd.DataFrame], pd.DataFrame] | None = None


def _read_bundled(filename: str) -> pd.DataFrame:
    return pd.read_csv(Path(__file__).parent / "tables" / filename)


def _read_cheese() -> pd.DataFrame:
    table = _read_bundled("cheese.csv")
    return table.assign(log_price=np.log(table["price"]), log_volume=np.log(table["volume"]))


def _preprocess_school(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with reference levels set and its two percentages, which vary by year, averaged by school."""
    dtypes = {name: pd.CategoricalDtype(list(codes.values())) for name, codes in originals.SCHOOL_CODES.items()}
    means = table.groupby("task")[["school_pct_free_meals", "school_pct_vr1"]].transform("mean")
    return table.astype(dtypes).assign(**means)


_DATA_SETS = {
    "baseball_1970": _DataSet(partial(_read_bundled, "baseball_1970.csv"), "hits"),
    "cheese": _DataSet(_read_cheese, "log_volume", inputs=("log_price", "display")),
    "contraception": _DataSet(
        partial(_read_bundled, "contraception.csv"),
        "uses_contraception",
        shared=("age_centered", "urban", "living_children"),
    ),
    "landmine": _DataSet(originals.read_landmine, "mine", inputs=originals.RADAR_INPUTS),
    "lansing_woods": _DataSet(partial(_read_bundled, "lansing_woods.csv"), None),
    "parkinsons": _DataSet(
        originals.read_parkinsons,
        "total_updrs",
        inputs=("test_time",),
        # Up to rounding, these two are three times jitter_rap and shimmer_apq3.
        shared=tuple(name for name in originals.VOICE_MEASURES if name not in ("jitter_ddp", "shimmer_dda")),
        task_features=("age", "female"),
    ),
    "printer_cmyk_lab": _DataSet(
        partial(_read_bundled, "printer_cmyk_lab.csv.gz"),
        "lab_l",
        inputs=("cyan", "magenta", "yellow", "black"),
    ),
    "radon": _DataSet(
        partial(_read_bundled, "radon.csv"),
        "log_radon",
        inputs=("floor",),
        task_features=("county_log_uranium",),
    ),
    "school": _DataSet(
        originals.read_school,
        "exam_score",
        inputs=("female", "vr_band"),
        shared=("year", "ethnic_group"),
        task_features=("school_pct_free_meals", "school_pct_vr1", "school_gender", "school_denomination"),
        preprocess=_preprocess_school,
    ),
    "sleepstudy": _DataSet(partial(_read_bundled, "sleepstudy.csv"), "reaction_ms", inputs=("day",)),
    "verbal_aggression": _DataSet(
        partial(_read_bundled, "verbal_aggression.csv.gz"),
        "aggressive",
        inputs=("mode",),
        shared=("behavior", "blame"),
        task_features=("subject_anger", "subject_female"),
    ),
}


def names() -> list[str]:
    """Return the names that `load` and `load_frame` accept. Landmine, parkinsons and school are downloaded."""
    return sorted(_DATA_SETS)


def load_frame(name: str) -> pd.DataFrame:
    """Return the table of the data set `name`, with one row per observation and a "task" column."""
    return _get_data_set(name).read_table()


def load(name: str) -> TaskData:
    """Return the data set `name` with its default target, inputs, shared inputs and task features."""
    data_set = _get_data_set(name)
    if data_set.target is None:
        raise DataError(f"Data set {name!r} has no target. Read its table with load_frame({name!r}).")
    table = data_set.read_table()
    return TaskData.from_frame(
        data_set.preprocess(table) if data_set.preprocess else table,
        task="task",
        target=data_set.target,
        inputs=data_set.inputs,
        shared=data_set.shared,
        task_features=data_set.task_features,
    )


def _get_data_set(name: str) -> _DataSet:
    if name not in _DATA_SETS:
        raise DataError(f"There is no data set {name!r}. {suggest_name(str(name), names())}")
    return _DATA_SETS[name]
