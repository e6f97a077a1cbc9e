"""Validation and encoding of tables from pandas, polars and pyarrow."""

import datetime as dt
import pickle
import time
from dataclasses import FrozenInstanceError
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.schema import to_names

COLUMNS = {
    "shop": ["b", "a", "b", "c"],
    "sales": [1.5, 2.5, 3.5, 4.5],
    "price": [4, 3, 2, 1],
    "color": ["red", "blue", "green", "blue"],
    "open": [True, False, True, True],
    "day": [dt.date(1970, 1, day) for day in (2, 3, 4, 11)],
    "size": [20.0, 10.0, 20.0, 30.0],
    "region": ["south", "north", "south", "north"],
    "visits": [5, 6, 7, 8],
}
ROLES = {
    "task": "shop",
    "target": "sales",
    "inputs": ["price", "color"],
    "shared": ["open", "day"],
    "task_features": ["size", "region"],
}
LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas-nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas-arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
}


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]


def build_data(library=pd.DataFrame, columns=None, **roles):
    return TaskData.from_frame(library(COLUMNS | (columns or {})), **ROLES | roles)


def test_every_library_gives_the_same_arrays_and_names(library):
    data = build_data(library)
    assert data.inputs == ("intercept", "price", "color[green]", "color[red]")
    assert (data.shared, data.task_features) == (("open", "day"), ("size", "region[south]"))
    assert_array_equal(data.x, [[1, 4, 0, 1], [1, 3, 0, 0], [1, 2, 1, 0], [1, 1, 0, 0]])
    assert_array_equal(data.shared_x, [[1, 1], [0, 2], [1, 3], [1, 10]])
    assert_array_equal(data.features, [[10, 0], [20, 1], [30, 0]])
    assert_array_equal(data.y, COLUMNS["sales"])
    assert_array_equal(data.task_index, [1, 0, 1, 2])
    assert_array_equal(data.column("visits"), COLUMNS["visits"])
    assert {array.dtype for array in (data.x, data.shared_x, data.features, data.y)} == {np.dtype(float)}
    pd.testing.assert_index_equal(data.tasks, pd.Index(["a", "b", "c"], name="shop"))
    pd.testing.assert_index_equal(data.row_labels, pd.RangeIndex(4))
    assert list(data.to_frame()) == list(COLUMNS)
    assert repr(data).startswith("TaskData: 4 rows in 3 tasks by 'shop'\n  rows a task: 1 to 2, median 1\n  target: ")


@pytest.mark.parametrize(
    "labels",
    [
        [2, 10, 2**60 + 1],
        [-1.5, 0.0, 2.5],
        [dt.date(2020, month, 1) for month in (1, 2, 3)],
        [dt.datetime(2020, 1, 1, hour) for hour in (1, 2, 3)],
        [dt.datetime(2020, 1, 1, hour, tzinfo=dt.UTC) for hour in (1, 2, 3)],
    ],
    ids=["integers", "floats", "dates", "times", "zoned"],
)
def test_task_labels_do_not_depend_on_the_library(library, labels):
    columns = {"shop": [labels[1], labels[0], None, labels[2]]}
    if isinstance(labels[0], int) and library not in (pl.DataFrame, pa.table, LIBRARIES["pandas-arrow"]):
        columns = {"shop": pd.array(columns["shop"])}
    data = build_data(library, columns, drop_missing=True)
    assert data.tasks.tolist() == [pd.Timestamp(x) if isinstance(x, dt.date) else x for x in labels]
    assert_array_equal(data.task_index, [1, 0, 2])
    for container in (labels, pl.Series(labels), pa.chunked_array([labels]), data.tasks):
        assert_array_equal(data.locate(container), [0, 1, 2])


def test_locate_compares_values_without_parsing_text():
    assert_array_equal(TaskData.from_arrays(None, [1, 2], [7, 9]).locate([7.0, "7", 9, 8]), [0, -1, 1, -1])
    days = np.array(["2020-01-01", "2020-01-02"], dtype="datetime64[D]")
    data = TaskData.from_arrays(None, [1, 2], days)
    assert_array_equal(data.locate(days.astype("datetime64[ns]")), [0, 1])
    assert_array_equal(data.locate([dt.date(2020, 1, 2), "2020-01-02", None]), [1, -1, -1])


def test_categoricals_keep_their_declared_order_without_unused_levels():
    order = ["unused", "red", "green", "blue"]
    frame = pd.DataFrame(COLUMNS).astype(
        {"color": pd.CategoricalDtype(order), "shop": pd.CategoricalDtype(["c", "b", "a", "z"])}
    )
    enum = pl.DataFrame(COLUMNS).cast({"color": pl.Enum(order), "shop": pl.Categorical})
    for source in (frame, pa.table(frame), pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype), enum):
        data = TaskData.from_frame(source, task="shop", target="sales", inputs="color")
        assert data.inputs == ("intercept", "color[green]", "color[blue]")
        assert_array_equal(data.x[:, 1:], [[0, 0], [0, 1], [1, 0], [0, 1]])
        pd.testing.assert_index_equal(data.tasks, pd.Index(["a", "b", "c"], name="shop"))


@pytest.mark.parametrize(
    "value",
    [
        Decimal("1.5"),
        dt.timedelta(hours=36),
        dt.datetime(1970, 1, 2, 12),
        dt.datetime(1970, 1, 2, 14, tzinfo=dt.timezone(dt.timedelta(hours=2))),
    ],
)
def test_decimals_durations_and_timestamps_become_numbers(library, value):
    assert_array_equal(build_data(library, {"price": [value] * 4}).x[:, 1], 1.5)


@pytest.mark.parametrize(
    ("target", "classes", "y", "binary"),
    [
        (["yes", "no", "yes"], ("no", "yes"), [1, 0, 1], [1, 0, 1]),
        (pd.Categorical(["ill", "well", "ill"], ["well", "ill"]), ("well", "ill"), [1, 0, 1], [1, 0, 1]),
        (pd.Categorical(["ill"] * 3, ["well", "ill"]), ("well", "ill"), [1, 1, 1], [1, 1, 1]),
        ([True, True, True], (False, True), [1, 1, 1], [1, 1, 1]),
        ([1, -1, 1], (-1, 1), [1, -1, 1], [1, 0, 1]),
        ([0.0, 0.0, 0.0], (0, 1), [0, 0, 0], [0, 0, 0]),
    ],
)
def test_binary_targets_get_classes_and_zero_one_codes(target, classes, y, binary):
    data = TaskData.from_arrays(None, target, [1, 1, 2])
    assert data.classes == classes
    assert_array_equal(data.y, y)
    assert_array_equal(data.binary_y(), binary)
    assert_array_equal(data.encode(data.take([1]), target=True).binary_y(), binary[1:2])


def test_binary_y_reports_a_third_value_or_unknown_classes():
    data = TaskData.from_arrays(None, [9, 0, 1, 1, 0], [1] * 5)
    assert data.classes is None
    with pytest.raises(DataError, match=r"third value, 9\.0 in row 0"):
        data.binary_y()
    with pytest.raises(DataError, match="Code it as 0 and 1"):
        data.with_target([5] * 5).binary_y()


@pytest.mark.parametrize(
    ("columns", "roles", "message"),
    [
        ({"price": [1.0, None, 2.0, 3.0]}, {}, "'price' has a missing value in row 1.*drop_missing"),
        ({"open": [True, None, True, False]}, {}, "'open' has a missing value in row 1"),
        ({"shop": ["a", "a", None, "b"]}, {}, "'shop' has a missing value in row 2"),
        ({"sales": [1.0, 2.0, 3.0, -np.inf]}, {}, "'sales' has an infinite value in row 3"),
        ({"price": [np.nan] * 4}, {"drop_missing": True}, "Every row.*'price'"),
        ({}, {"inputs": ["Prise"]}, "no column 'Prise'. Did you mean 'price'"),
        ({}, {"inputs": ["price", "price"]}, "'price' is repeated in inputs"),
        ({}, {"shared": "price"}, "'price' has two roles, inputs and shared"),
        ({}, {"inputs": "sales"}, "target 'sales' is also in inputs"),
        ({}, {"task": ["shop", "region"]}, "task= takes the name of one column"),
        ({"intercept": [1] * 4}, {"inputs": "intercept"}, "constant input"),
        ({"color[red]": [1] * 4}, {"shared": "color[red]"}, r"both encoded as 'color\[red\]'"),
        ({name: [] for name in COLUMNS}, {}, "empty"),
        ({"size": [1, 2, 3, 4]}, {}, "'size' varies within task 'b': 1 in row 0 but 3 in row 2"),
        ({"price": ["1.5", "2", "3", "4"]}, {}, "'price' holds numbers stored as text"),
        ({"sales": ["1.5", "2", "3", "4"]}, {}, "'sales' holds numbers stored as text"),
        ({"sales": ["no", "yes", "no", "Yes"]}, {}, "3 classes.*'Yes', first in row 3"),
        ({"sales": ["no"] * 4}, {}, "one class 'no'"),
        ({"price": [[1], [2], [3], [4]]}, {}, "'price' holds lists"),
    ],
)
def test_invalid_columns_or_roles_raise(library, columns, roles, message):
    with pytest.raises(DataError, match=message):
        build_data(library, columns, **roles)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame(COLUMNS).rename(columns={"visits": "price"}), "2 columns named 'price'"),
        (pa.table(COLUMNS).rename_columns({"visits": "price"}), "repeated column"),
        (pd.DataFrame(COLUMNS).set_index("shop"), "reset_index"),
        (pd.DataFrame(COLUMNS).assign(shop=[7, "7", 7, 8]), "'shop' mixes types"),
        (pl.LazyFrame(COLUMNS), "collect"),
        (np.ones((4, 2)), "from_arrays"),
    ],
)
def test_invalid_frames_raise(frame, message):
    with pytest.raises(DataError, match=message):
        TaskData.from_frame(frame, **ROLES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [f"id{row}" for row in range(30)]}, "'x0' has 30 levels in 30 rows.*identifier"),
        ({"X": [*map(str, range(29)), "n/a"]}, "stored as text.*'n/a'"),
        ({"X": np.ones(29)}, "'x0' has 29 rows but 'task' has 30"),
        ({"X": np.ones((30, 2, 2))}, r"shape \(30, 2, 2\)"),
        ({"X": np.ones((30, 2)), "inputs": "a"}, "1 input names for 2 columns"),
        ({"X": np.ones(30), "inputs": "y"}, "Two arrays are named 'y'"),
        ({"X": np.ma.masked_equal(np.arange(30), 4)}, "'x0' has a missing value in row 4"),
    ],
)
def test_invalid_arrays_raise(arguments, message):
    with pytest.raises(DataError, match=message):
        TaskData.from_arrays(y=np.arange(30), task=np.arange(30) % 3, **arguments)


def test_as_names_accepts_one_name_several_or_none():
    assert [to_names(names) for names in ("ab", 7, ["a", 7], [], None)] == [("ab",), ("7",), ("a", "7"), (), ()]
    assert to_names(None, default=None) is None
    assert to_names([], default=None) == ()


def test_from_arrays_ignores_the_pandas_index_and_generates_names():
    y = pd.Series([1.0, 2.0, 3.0], index=[2, 1, 0])
    other_arrays = {"shared": [7, 8, 9], "task_features": {"age": [5, 4, 5]}, "columns": {"trials": [3, 3, 4]}}
    data = TaskData.from_arrays([[1, 2], [3, 4], [5, 6]], y, ["b", "a", "b"], **other_arrays)
    assert (data.task, data.target, data.inputs) == ("task", "y", ("intercept", "x0", "x1"))
    assert (data.shared, data.task_features) == (("shared0",), ("age",))
    assert_array_equal(np.column_stack([data.x, data.y]), [[1, 1, 2, 1], [1, 3, 4, 2], [1, 5, 6, 3]])
    assert_array_equal(data.features, [[4], [5]])
    assert_array_equal(data.column("trials"), [3, 3, 4])


def test_dropped_rows_are_counted_and_other_columns_stay_aligned():
    frame = pd.DataFrame(COLUMNS | {"price": [1, np.nan, 2, np.inf], "note": None}, index=list("wxyz"))
    data = TaskData.from_frame(frame, **ROLES, drop_missing=True)
    assert (data.n_dropped, list(data.row_labels), list(data.tasks)) == (2, ["w", "y"], ["b"])
    assert "2 dropped" in repr(data)
    assert_array_equal(data.column("visits"), [5, 7])
    for name, message in [("note", "missing value in row 'w'"), ("color", "holds text"), ("visit", "mean")]:
        with pytest.raises(DataError, match=message):
            data.column(name)


def test_data_is_immutable_and_shares_no_memory_with_its_source(library):
    values = np.arange(4.0)
    frame = library(COLUMNS | {"visits": values, "sales": values})
    data = TaskData.from_frame(frame, **ROLES)
    values[:] = -1
    for table in (frame, data.to_frame()):
        if isinstance(table, pd.DataFrame):
            table.loc[0, "visits"] = -1
    data.column("visits")[:] = -1
    assert_array_equal([data.column("visits"), data.y], [np.arange(4)] * 2)
    for other in (data, data.take([0]), pickle.loads(pickle.dumps(data))):
        arrays = (other.x, other.shared_x, other.features, other.y, other.task_index)
        assert not any(array.flags.writeable for array in arrays)
    with pytest.raises(FrozenInstanceError):
        data.y = values


def test_encode_applies_the_existing_levels_to_new_rows(library):
    rows = {"shop": ["z", "a"], "price": [9, 8], "color": ["red", "red"], "open": [0, 1]}
    rows["day"] = COLUMNS["day"][:2]
    new = build_data().encode(library(rows))
    assert (list(new.tasks), new.inputs, new.features.shape) == (["a", "z"], build_data().inputs, (2, 2))
    assert_array_equal(new.x, [[1, 9, 0, 1], [1, 8, 0, 1]])
    assert np.isnan([*new.y, *new.features.flat]).all()
    rows |= {"sales": [1, 2], "size": [5, 6], "region": ["south", "north"]}
    with_all_roles = build_data().take([]).encode(library(rows), target=True, features=True)
    assert_array_equal(with_all_roles.features, [[6, 0], [5, 1]])
    assert_array_equal(with_all_roles.y, [1, 2])
    assert with_all_roles.classes is None


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda frame: frame.assign(color="pink"), "'color' has the unseen level 'pink' in row 0"),
        (lambda frame: frame.assign(open=2), "'open' has the unseen level 2"),
        (lambda frame: frame.assign(day=3), "'day' holds numbers.*dates"),
        (lambda frame: frame.assign(price=np.nan), "'price' has a missing value"),
        (lambda frame: frame.drop(columns="price"), "no column 'price'"),
    ],
)
def test_encode_rejects_rows_that_do_not_match_the_schema(modify, message):
    with pytest.raises(DataError, match=message):
        build_data().encode(modify(pd.DataFrame(COLUMNS)))


def test_take_keeps_every_task_and_the_encoding(library):
    data = build_data(library)
    for rows, expected in [([3, 0, 0], [3, 0, 0]), (data.y > 3, [2, 3]), ([], [])]:
        subset = data.take(rows)
        assert (subset.n_tasks, subset.inputs, list(subset.row_labels)) == (3, data.inputs, expected)
        assert_array_equal(subset.features, data.features)
        assert_array_equal(subset.column("visits"), data.column("visits")[expected])
        reencoded = data.encode(subset, target=True, features=True)
        assert_array_equal(reencoded.x, data.x[expected])
        assert list(reencoded.tasks[reencoded.task_index]) == list(subset.tasks[subset.task_index])
    for rows in ([4], [True, False], [0.5]):
        with pytest.raises(DataError, match="rows"):
            data.take(rows)


def test_with_target_replaces_the_classes_and_the_source_column():
    data = build_data(columns={"sales": ["no", "yes", "no", "no"]})
    new = data.with_target(np.arange(4))
    assert (new.classes, data.with_target([2, 5, 2, 2]).classes) == (None, (2, 5))
    assert_array_equal([new.y, new.to_frame()["sales"], new.encode(new, target=True).y], [np.arange(4)] * 3)
    assert data.to_frame()["sales"].tolist() == ["no", "yes", "no", "no"]
    with pytest.raises(DataError, match="3 values for 4 rows"):
        data.with_target([1, 2, 3])


def test_a_million_rows_are_encoded_within_two_cpu_seconds():
    codes = np.random.default_rng(0).integers(1000, size=1_000_000)
    labels = np.array([f"shop {code}" for code in range(1000)], dtype=object)
    frame = pd.DataFrame({"shop": labels[codes], "color": labels[codes % 3], "size": codes, "y": codes / 2})
    start = time.process_time()
    data = TaskData.from_frame(frame, task="shop", target="y", inputs="color", task_features="size")
    assert time.process_time() - start < 2
    assert_array_equal(data.features[data.task_index, 0], codes)
