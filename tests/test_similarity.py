import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.sparse import csgraph

from taskzoo import DataError
from taskzoo.models.similarity import Similarity, build_laplacian

TASKS = pd.Index(["a", "b", "c", "d"])
EXPECTED = np.array([[0, 2, 0.5, 0], [2, 0, -1, 0], [0.5, -1, 0, 0], [0, 0, 0, 0]])
ASYMMETRIC = 2 * np.triu(EXPECTED) + np.eye(4)
LABELED = pd.DataFrame(ASYMMETRIC, TASKS, TASKS)
EDGES = [("b", "a", 2), ("a", "c", 0.5), ("b", "c", -1)]
COLUMNS = {"from": ["b", "a", "b"], "to": ["a", "c", "c"], "weight": [2.0, 0.5, -1.0]}


@pytest.mark.parametrize(
    "value",
    [
        ASYMMETRIC,
        ASYMMETRIC.tolist(),
        sparse.coo_matrix(ASYMMETRIC),
        LABELED.iloc[[2, 0, 3, 1], [1, 3, 2, 0]],
        LABELED.astype(pd.SparseDtype(float, 0)).iloc[::-1],
        EDGES,
        [list(edge) for edge in EDGES],
        [("a", "b", 3), ("b", "a"), ("d", "d", 9), *EDGES[1:]],
        pd.DataFrame(EDGES),
        pd.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS),
        pa.table(COLUMNS),
    ],
)
def test_every_input_format_gives_the_same_matrix(value):
    similarity = Similarity.from_value(value)
    assert Similarity.from_value(similarity) is similarity
    np.testing.assert_array_equal(similarity.get_matrix(TASKS).toarray(), EXPECTED)
    if similarity.labels is not None:
        order = [3, 1, 0, 2]
        np.testing.assert_array_equal(similarity.get_matrix(TASKS[order]).toarray(), EXPECTED[np.ix_(order, order)])


def test_small_inputs_are_disambiguated_by_type():
    def parse_matrix(value):
        return Similarity.from_value(value).get_matrix(pd.Index([0, 1, 2])).toarray().tolist()

    chain = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert parse_matrix(zip([0, 1], [1, 2], strict=True)) == chain
    assert parse_matrix(pd.DataFrame({"from": [0, 1], "to": [1.0, 2.0]})) == chain
    assert parse_matrix(chain) == parse_matrix(np.array(chain, bool)) == parse_matrix(pd.DataFrame(chain)) == chain
    assert parse_matrix([(0, 1, 1), (1, 2, 1), (0, 2, 0)]) == chain
    assert parse_matrix([]) == np.zeros((3, 3)).tolist()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[0, 1, 1], [1, 2, 1], [0, 2, 5]], "could be a 3 by 3 matrix or a list of 3 edges"),
        (pd.DataFrame([(0, 1), (1, 2)]), "could be a 2 by 2 matrix"),
        (pl.DataFrame({"a": [0.0, 0.5], "b": [0.5, 0.0]}), "neither a labeled matrix nor an edge list"),
        (LABELED.rename(columns={"d": "e"}), "columns 'e' are not in its index"),
        (LABELED.iloc[:3, :3], "lacks the tasks 'd'"),
        (LABELED.iloc[[0, 0, 1], [0, 1, 1]], "lists 'a' twice"),
        (LABELED.replace(4, np.nan), "row 'a' and column 'b' is nan"),
        (np.ones((5, 2)), r"shape \(5, 2\)"),
        (np.ones((3, 3)), "3 by 3, but there are 4 tasks"),
        (np.full((4, 4), "x"), "not numbers"),
        ([("a", "z")], "names 'z', which are not among the tasks"),
        ([(0, 1)], "names 0, 1, .* does not name the tasks 'a'"),
        ([("a", "b"), ("a", "b")], "repeats the edge from 'a' to 'b' in row 1"),
        ([("a", "b"), ("a", None)], "'second task' has a missing value in row 1"),
        ([("a", "b", "high")], "'weight' holds text"),
        ([("a", "b"), ("c",)], "Item 1 .* has 1 values"),
        (["ab", "cd"], "Item 0 of the similarity is 'ab'"),
        ({"a": ["b"]}, "cannot be a dict"),
    ],
)
def test_invalid_input_raises_data_error(value, message):
    with pytest.raises(DataError, match=message):
        Similarity.from_value(value).get_matrix(TASKS)


def test_large_sparse_graph_is_not_densified():
    size = 300_000
    matrix = Similarity.from_value(sparse.eye_array(size, k=1)).get_matrix(pd.RangeIndex(size))
    assert matrix.nnz == 2 * (size - 1)


def test_laplacian_matches_scipy():
    matrix = Similarity.from_value(ASYMMETRIC).matrix
    np.testing.assert_allclose(build_laplacian(matrix).toarray(), csgraph.laplacian(EXPECTED))
