"""The bundled and the downloaded data sets, and the download cache."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pooch
import pytest

from taskzoo import datasets
from taskzoo.datasets import DataError, load, load_frame, names, originals
from taskzoo.datasets.downloads import Download

# The published numbers of rows and tasks.
BUNDLED = {
    "baseball_1970": (18, 18),
    "cheese": (5555, 88),
    "contraception": (1934, 60),
    "lansing_woods": (2251, 6),
    "printer_cmyk_lab": (13468, 9),
    "radon": (919, 85),
    "sleepstudy": (180, 18),
    "verbal_aggression": (7584, 316),
}
DOWNLOADED = {"landmine": (14820, 29), "parkinsons": (5875, 42), "school": (15362, 139)}
SIZES = BUNDLED | DOWNLOADED
CONTENT = b"the original file"

DATA_DIRECTORY = os.environ.get("TASKZOO_DATA")
needs_originals = pytest.mark.skipif(not DATA_DIRECTORY, reason="set TASKZOO_DATA to a directory of the original files")


@pytest.mark.parametrize("name", [*BUNDLED, *(pytest.param(n, marks=needs_originals) for n in DOWNLOADED)])
def test_tables_have_their_published_size(name):
    frame = load_frame(name)
    assert (len(frame), frame["task"].nunique()) == SIZES[name]
    if name != "lansing_woods":
        data = load(name)
        assert (data.n_rows, data.n_tasks) == SIZES[name]
        np.testing.assert_array_equal(data.y, frame[data.target])
        design = np.hstack([data.x, data.shared_x, data.features[data.task_index]])
        assert np.linalg.matrix_rank(design) == design.shape[1]


def test_only_the_redistributable_tables_are_bundled_and_each_is_credited():
    directory = Path(datasets.__file__).parent / "tables"
    files = [path.name for path in directory.iterdir() if path.name not in ("README.md", "GPL-3.txt", "Zlib.txt")]
    assert sorted(file.partition(".")[0] for file in files) == sorted(BUNDLED)
    assert all(f"`{file}`" in (directory / "README.md").read_text() for file in files)
    assert names() == sorted(SIZES)


def test_sleepstudy_gives_the_known_least_squares_line():
    data = load("sleepstudy")
    np.testing.assert_allclose(np.linalg.lstsq(data.x, data.y)[0], [251.405, 10.467], atol=1e-3)


def test_bundled_tables_have_their_default_roles():
    radon = load("radon")
    cheese = load("cheese")
    survey = load("contraception")
    assert (radon.inputs, radon.task_features) == (("intercept", "floor"), ("county_log_uranium",))
    assert cheese.inputs == ("intercept", "log_price", "display")
    np.testing.assert_allclose(np.exp(cheese.y), cheese.column("volume"))
    np.testing.assert_allclose(np.exp(cheese.x[:, 1]), cheese.column("price"))
    assert (survey.inputs, survey.classes) == (("intercept",), (0, 1))
    assert survey.shared == ("age_centered", "urban", *(f"living_children[{n}]" for n in (1, 2, "3+")))
    assert set(load("baseball_1970").column("at_bats")) == {45}


def test_unusable_names_raise_with_a_remedy():
    with pytest.raises(DataError, match="load_frame"):
        load("lansing_woods")
    with pytest.raises(DataError, match="Did you mean 'sleepstudy'"):
        load_frame("sleep_study")


def test_loading_a_bundled_table_needs_no_optional_or_heavy_library():
    # A stub parent package avoids the imports in taskzoo/__init__.py.
    script = f"""
import sys, types
sys.modules["taskzoo"] = parent = types.ModuleType("taskzoo")
parent.__path__ = [{str(Path(datasets.__file__).parents[1])!r}]
sys.modules.update(dict.fromkeys(["jax", "pooch", "scipy.io", "pyarrow"]))
import polars
from taskzoo.datasets import load
data = load("contraception")
frame = polars.DataFrame(data.to_frame().to_dict("list"))
print((data.encode(frame).shared_x == data.shared_x).all())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr


@needs_originals
@pytest.mark.parametrize("name", ["landmine", "school"])
def test_parsed_originals_equal_the_reference_tables(name):
    reference_path = Path(DATA_DIRECTORY).parent / "tables" / f"{name}.csv.gz"
    if not reference_path.exists():
        pytest.skip(f"there is no {reference_path} to compare with")
    expected = pd.read_csv(reference_path)
    pd.testing.assert_frame_equal(load_frame(name), expected, rtol=1e-12, atol=0)


@needs_originals
def test_school_has_its_reference_levels_and_averaged_percentages():
    data = load("school")
    frame = load_frame("school")
    assert data.inputs == ("intercept", "female", "vr_band[VR2]", "vr_band[VR3]", "vr_band[unknown]")
    assert data.shared[:3] == ("year[1986]", "year[1987]", "ethnic_group[African]")
    assert "ethnic_group[ESWI]" not in data.shared
    means = frame.groupby("task")[["school_pct_free_meals", "school_pct_vr1"]].mean()
    np.testing.assert_allclose(data.features[:, :2], means)
    np.testing.assert_array_equal(data.encode(frame).shared_x, data.shared_x)


@needs_originals
def test_parkinsons_columns_are_named_in_the_right_order():
    frame = load_frame("parkinsons")
    assert frame.groupby("task")["female"].first().sum() == 14
    assert (frame["test_time"] < 0).sum() == 12
    np.testing.assert_allclose(frame["jitter_ddp"], 3 * frame["jitter_rap"], atol=3e-5)
    np.testing.assert_allclose(frame["shimmer_dda"], 3 * frame["shimmer_apq3"], atol=3e-5)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A server of one file on loopback, with an empty cache and no local directory."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.content)

        def log_message(self, *args):
            pass

    monkeypatch.delenv("TASKZOO_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path / "cache" / project)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count = 0
        server.status = 200
        server.content = CONTENT
        server.url = f"http://127.0.0.1:{server.server_port}/file.dat"
        server.download = Download(server.url, hashlib.sha256(CONTENT).hexdigest())
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_data_set_is_downloaded_once(server, monkeypatch):
    server.content = b"1  117241803 111\r\n313918382413 131\r\n"
    monkeypatch.setattr(originals, "SCHOOL", Download(server.url, hashlib.sha256(server.content).hexdigest()))
    for _ in range(2):
        last = load_frame("school").iloc[-1].tolist()
        assert last == [139, 1987, 1, "VR2", "ESWI", 38, 24, "girls", "maintained", 18]
    assert server.request_count == 1


def test_a_corrupt_cache_is_downloaded_again(server, tmp_path):
    server.download.read()
    (tmp_path / "cache" / "taskzoo" / "file.dat").write_bytes(b"the orig")
    assert (server.download.read(), server.request_count) == (CONTENT, 2)


@pytest.mark.parametrize(("status", "reason"), [(200, "SHA256"), (404, "404")])
def test_a_failed_download_raises_and_is_not_cached(server, tmp_path, status, reason):
    server.status = status
    server.content = b"something else"
    with pytest.raises(DataError, match=f"(?s){reason}.*TASKZOO_DATA"):
        server.download.read()
    assert list((tmp_path / "cache" / "taskzoo").iterdir()) == []


def test_download_succeeds_if_the_cache_cannot_be_created(server, tmp_path):
    (tmp_path / "cache").write_text("a file at the cache directory's path")
    assert server.download.read() == CONTENT


def test_a_local_copy_is_verified_and_used_without_a_request(server, monkeypatch, tmp_path):
    monkeypatch.setenv("TASKZOO_DATA", str(tmp_path))
    with pytest.raises(DataError, match=r"file\.dat cannot be read.*unset TASKZOO_DATA"):
        server.download.read()
    (tmp_path / "file.dat").write_bytes(b"edited")
    with pytest.raises(DataError, match="corrupt or modified"):
        server.download.read()
    (tmp_path / "file.dat").write_bytes(CONTENT)
    assert (server.download.read(), server.request_count) == (CONTENT, 0)
