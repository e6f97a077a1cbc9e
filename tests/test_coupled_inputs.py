"""How Evolving reads times and Graph reads similarities, and which inputs they reject."""

from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from test_coupled import COMPONENT_SIZES, DATA, SIMILARITY, make_frame, read_data

import taskzoo as tz
from taskzoo.inference.runtime import compilation

P = tz.priors
L = tz.likelihoods


def sort_tasks_by_time(labels, time=None, **columns):
    """Return the task `labels` in the order that `Evolving(time)` gives them, and the gaps between their times."""
    data = read_data(pd.DataFrame({"task": labels, "x": 0.0, "y": np.arange(len(labels)) / 3, **columns}))
    graph = tz.Model(P.Evolving(time)).resolve(data).prior.link(data, None)
    return data.tasks[np.argsort(graph.node_id)].tolist(), graph.edge_values.tolist()


MONTHS = ["Jan", "Feb", "Apr"]


@pytest.mark.parametrize(
    ("labels", "time", "columns"),
    [
        (["2", "10", "26"], None, {}),
        (["2023-12-31", "2024-01-07", "2024-01-21"], None, {}),
        (list(pd.to_datetime(["2023-12-31", "2024-01-07", "2024-01-21"])), None, {}),
        (pd.Categorical(MONTHS, ["Jan", "Feb", "Mar", "Apr"], ordered=True), None, {}),
        (MONTHS, ["Jan", "Feb", "Mar", "Apr"], {}),
        (MONTHS, pd.Series([5, 6, 8], MONTHS), {}),
        (MONTHS, "elapsed", {"elapsed": pd.to_timedelta([0, 1, 3], "h")}),
    ],
)
def test_tasks_are_sorted_by_time(labels, time, columns):
    order, gaps = sort_tasks_by_time(labels, time, **columns)
    assert order == list(labels)
    np.testing.assert_allclose(gaps, [2 / 3, 4 / 3])


@pytest.mark.parametrize(
    ("labels", "time", "columns", "message"),
    [
        (MONTHS, None, {}, "their order is unknown"),
        (pd.Categorical(MONTHS), None, {}, "their order is unknown"),
        (["01/02/2024", "02/01/2024", "03/01/2024"], None, {}, "their order is unknown"),
        (["7", "007", "8"], None, {}, "'007' has the same time as task '7'"),
        (MONTHS, ["Jan", "Feb"], {}, "nothing for the task 'Apr'"),
        (MONTHS, ["Jan", "Feb", "Jan", "Apr"], {}, "'Jan' twice"),
        (MONTHS, {"Jan": 1, "Feb": np.nan, "Apr": 3}, {}, "task 'Feb' is missing"),
        (["a", "a", "b"], "day", {"day": [1, 2, 3]}, "'day' varies within task 'a'"),
    ],
)
def test_ambiguous_or_missing_times_are_rejected(labels, time, columns, message):
    with pytest.raises(tz.DataError, match=message):
        sort_tasks_by_time(labels, time, **columns)


def test_every_similarity_format_gives_the_same_graph():
    edges = sparse.triu(sparse.coo_array(SIMILARITY))
    similarities = [
        SIMILARITY,
        sparse.csr_array(SIMILARITY),
        pd.DataFrame(SIMILARITY).iloc[::-1],
        list(zip(edges.row, edges.col, edges.data, strict=True)),
    ]
    for similarity in similarities:
        graph = P.Graph(similarity).link(DATA, None)
        np.testing.assert_allclose(SIMILARITY[graph.edge_source, graph.edge_target], graph.edge_values)
        assert len(graph.edge_values) == 31
        np.testing.assert_array_equal(graph.node_values, COMPONENT_SIZES)
        assert graph.bandwidth == 2


def test_invalid_graphs_and_unsupported_methods_are_rejected(monkeypatch):
    monkeypatch.setattr(compilation, "_programs", OrderedDict())
    with pytest.raises(tz.DataError, match="'a' and 'b' is negative"):
        P.Graph([("a", "b", -1.0)])
    with pytest.raises(tz.DataError, match=r"does not name the task 0.*labels '0'"):
        P.Graph([("0", "1")]).link(DATA, None)
    with pytest.raises(ValueError, match=r"Evolving couples the tasks.*per_task.*NUTS"):
        tz.fit(tz.Model(P.Evolving(), L.Gaussian("per_task")), DATA, tz.SVI())
    assert not compilation._programs
    star_edges = [(0, task) for task in range(1, 20000)]
    with pytest.raises(MemoryError, match="Link each task to fewer"):
        tz.fit(tz.Model(P.Graph(star_edges)), read_data(make_frame(np.arange(20000))))


def test_new_times_are_parsed_like_fitted_times():
    def make_data(**columns):
        return tz.TaskData.from_frame(columns | {"y": np.ones(len(columns["task"]))}, task="task", target="y")

    def parse_new_time(fitted_times, new_times):
        fitted_data = make_data(task=["a", "b"], time=fitted_times)
        prior = P.Evolving("time").resolve(fitted_data)
        return prior.link(make_data(task=["c"], time=new_times), prior.link(fitted_data, None)).node_id[0]

    seasons = pd.Categorical(["spring", "summer"], ["spring", "summer", "autumn", "winter"], ordered=True)
    assert parse_new_time(seasons, pd.Categorical(["winter"], ordered=True)) == 3
    for fitted_times, new_times, message in [
        ([1992, 1996], ["2000-11-07"], "must be numbers"),
        (["1992-11-03", "1996-11-05"], [2000], "must be dates"),
        (seasons, ["fall"], "not in the declared order"),
        ([202312, 202401], [202402], "dates without dashes"),
    ]:
        with pytest.raises(tz.DataError, match=message):
            parse_new_time(fitted_times, new_times)


@pytest.mark.parametrize("time", [None, "month"])
def test_categorical_order_overrides_numeric_order(time):
    months = pd.Categorical([1, 2, 11, 12], [11, 12, 1, 2], ordered=True)
    data = tz.TaskData.from_frame({"task": months, "month": months, "y": np.arange(4)}, task="task", target="y")
    assert P.Evolving(time).resolve(data).link(data, None).node_id.tolist() == [2, 3, 0, 1]
