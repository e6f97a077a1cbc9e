"""A saved fit round-trips, and a damaged file is refused."""

import datetime
import decimal
import json
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import arviz as az
import equinox as eqx
import h5py
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import fit_without_warnings, get_sleepstudy_fit, replace_in_fit
from saved_fits import compute_integrated_answers, compute_stored_answers

import taskzoo as tz

SLEEP = tz.datasets.load_frame("sleepstudy")
NEW_ROWS = SLEEP.head(4).assign(task=1)


@pytest.fixture
def path(tmp_path):
    get_sleepstudy_fit().save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def compute_answers(fit):
    answers = compute_stored_answers(fit, NEW_ROWS) | compute_integrated_answers(fit, NEW_ROWS)
    return {name: np.asarray(values, float).tolist() for name, values in answers.items()}


@pytest.mark.filterwarnings("ignore:The scores of")
@pytest.mark.slow
def test_a_new_process_gives_identical_answers(path):
    code = (
        "import json, sys, taskzoo, test_saving as t; print(json.dumps(t.compute_answers(taskzoo.load(sys.argv[1]))))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, path], cwd=Path(__file__).parent, capture_output=True, check=True
    )
    assert json.loads(process.stdout) == compute_answers(get_sleepstudy_fit())


def test_arviz_opens_the_file(path):
    tree = az.from_netcdf(path)
    np.testing.assert_array_equal(tree["posterior"]["coef"], get_sleepstudy_fit().posterior["coef"])
    np.testing.assert_array_equal(tree["observed_data"]["reaction_ms"], SLEEP["reaction_ms"])
    assert az.summary(tree, var_names="noise")["r_hat"].astype(float).item() < 1.01
    assert tree.attrs["taskzoo_format_version"] == 2


DAYS = pd.date_range("2024-03-20", periods=18)
LABELS = {
    "text": ["007", "7", "NA", "é/ü", " ", "\0", *"abcdefghijkl"],
    "float": np.arange(18) / 3,
    "huge": [2**70 + index for index in range(18)],
    "unsigned": np.arange(18, dtype=np.uint64) + 2**63,
    "nullable": pd.array(range(18), "Int32"),
    "date": list(DAYS.date),
    "nanoseconds": DAYS.as_unit("ns") + pd.Timedelta(1, "ns"),
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "time": [datetime.time(hour) for hour in range(18)],
    "duration": DAYS - DAYS[0],
    "period": pd.period_range("2024Q1", periods=18, freq="Q"),
    "interval": pd.interval_range(0, 18),
    "ordered": pd.Categorical(list("rqponmlkjihgfedcba"), list("rqponmlkjihgfedcba"), ordered=True),
    "tuple": pd.Series([("a", index) for index in range(18)]),
    "decimal": [decimal.Decimal(index) / 10 for index in range(18)],
    "uuid": [uuid.UUID(int=index) for index in range(18)],
    "bytes": [bytes([index, 255]) for index in range(18)],
}


def relabel_fit(frame, target="reaction_ms"):
    """Return the shared fit's draws under the labels of `frame`, which avoids a fit for each type of label."""
    return replace_in_fit(
        get_sleepstudy_fit(), data=tz.TaskData.from_frame(frame, task="task", target=target, inputs="day")
    )


@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_every_type_round_trip(kind, tmp_path):
    labels = pd.Series(LABELS[kind]).iloc[pd.factorize(SLEEP["task"])[0]].array
    frame = SLEEP.assign(task=labels).set_axis(pd.Index(labels, name="kind", tupleize_cols=False))
    fit = relabel_fit(frame)
    fit.save(tmp_path / "fit.nc")
    loaded = tz.load(tmp_path / "fit.nc")
    pd.testing.assert_index_equal(loaded.data.tasks, fit.data.tasks)
    assert loaded.data.row_labels.tolist() == frame.index.tolist()
    assert loaded.predict(frame[::17]).equals(fit.predict(frame[::17]))
    assert az.from_netcdf(tmp_path / "fit.nc")["posterior"].sizes["task"] == 18


def test_special_characters_and_a_multi_index_round_trip(tmp_path):
    frame = SLEEP.rename(columns={"reaction_ms": "ms/try"}).set_index([SLEEP["task"] * 2, SLEEP["day"].astype(str)])
    fit = relabel_fit(frame.rename_axis(["a", None]), target="ms/try")
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(tz.load(tmp_path / "fit.nc").predict(), fit.predict())


@pytest.mark.parametrize("name", ["row", "draw", "."])
def test_any_name_serves_as_the_target(name, tmp_path):
    fit = relabel_fit(SLEEP.rename(columns={"reaction_ms": name}), target=name)
    fit.save(tmp_path / "fit.nc")
    assert tz.load(tmp_path / "fit.nc").to_arviz(draws=40)["log_likelihood"].sizes["row"] == 180


def test_unused_columns_are_never_saved_and_rows_only_on_request(tmp_path):
    tasks = SLEEP["task"].astype("category").cat.add_categories("confidential")
    fit = relabel_fit(SLEEP.assign(note="confidential", task=tasks).set_axis([f"person{row}" for row in range(180)]))
    fit.save(tmp_path / "rows.nc")
    fit.save(tmp_path / "no_rows.nc", rows=False)
    with_rows, no_rows = ((tmp_path / name).read_bytes() for name in ("rows.nc", "no_rows.nc"))
    assert b"confidential" not in with_rows + no_rows
    for secret in (b"person17", fit.data.y[5].tobytes()):
        assert secret in with_rows
        assert secret not in no_rows

    loaded = tz.load(tmp_path / "no_rows.nc")
    assert repr(loaded) == repr(fit)
    assert loaded.predict(SLEEP).equals(fit.predict(SLEEP))
    assert loaded.adapt(NEW_ROWS).summary().equals(fit.adapt(NEW_ROWS).summary())
    for method in (loaded.predict, loaded.loo, loaded.kfold, loaded.to_arviz, loaded.single_task):
        with pytest.raises(tz.DataError, match="saved without them"):
            method()


def test_an_adapted_fit_round_trips_without_its_parents_rows(tmp_path):
    adapted = get_sleepstudy_fit().adapt(NEW_ROWS)
    adapted.save(tmp_path / "fit.nc")
    loaded = tz.load(tmp_path / "fit.nc")
    assert loaded.predict().equals(adapted.predict())
    assert loaded.summary().equals(adapted.summary())
    assert loaded.parent.data.n_rows == 0


def test_a_failed_fit_stays_failed(tmp_path):
    fit_without_warnings(get_sleepstudy_fit().model, get_sleepstudy_fit().data, tz.NUTS(draws=20)).save(
        tmp_path / "fit.nc"
    )
    assert not tz.load(tmp_path / "fit.nc").diagnose().ok


class Spherical(tz.priors.Prior):
    mean_scale: float = 1.0
    sd_scale: float = 1.0
    multiplier: float = 1.0
    site_name: str = eqx.field(static=True, default="sd")

    def __call__(self, tasks):
        mean = numpyro.sample("mean", dist.Normal(np.zeros(tasks.n_inputs), self.mean_scale).to_event(1))
        sd = numpyro.sample(self.site_name, dist.HalfNormal(self.sd_scale))
        return tz.priors.Law(mean, scale=self.multiplier * sd * np.ones(tasks.n_inputs))


def test_a_custom_prior_is_passed_back_in_and_checked(path):
    with pytest.raises(tz.DataError, match="holds its own SharedMean"):
        tz.load(path, prior=Spherical())
    fit = tz.fit(tz.Model(Spherical()), get_sleepstudy_fit().data, tz.EmpiricalBayes(hyperprior=False, draws=100))
    fit.save(path)
    loaded = tz.load(path, prior=Spherical())
    assert loaded.adapt(NEW_ROWS).summary().equals(fit.adapt(NEW_ROWS).summary())
    assert loaded.estimate.identical(fit.estimate)
    with pytest.raises(tz.DataError, match=r"prior=Spherical\("):
        tz.load(path)
    for change in [{"mean_scale": 2.0}, {"sd_scale": 2.0}, {"multiplier": 2.0}, {"site_name": "spread"}]:
        with pytest.raises(tz.DataError, match="not the one that was fitted"):
            tz.load(path, prior=Spherical(**change))


@pytest.mark.slow
def test_a_custom_prior_is_accepted_without_the_rows_that_set_the_noise_floor(tmp_path):
    data = get_sleepstudy_fit().data
    data = data.with_target(1e6 + data.y / 25)
    model = tz.Model(Spherical(mean_scale=1e7), standardize=False)
    fit = fit_without_warnings(model, data, tz.EmpiricalBayes(hyperprior=False, draws=100))
    fit.save(tmp_path / "fit.nc", rows=False)
    assert tz.load(tmp_path / "fit.nc", prior=model.prior).posterior.identical(fit.posterior)


@pytest.mark.slow
def test_a_loaded_fit_refits_with_its_original_prior(path):
    expected = get_sleepstudy_fit().kfold(folds=2).elpd_i
    np.testing.assert_array_equal(tz.load(path).kfold(folds=2).elpd_i, expected)


def test_damaged_foreign_and_newer_files_are_refused(path):
    content = path.read_bytes()
    offset = content.index(get_sleepstudy_fit()._result.population.noise[7:9].tobytes())
    flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
    foreign = bytes(get_sleepstudy_fit().posterior.to_netcdf(engine="h5netcdf"))
    for damaged in (b"", b"task,y\n1,2\n", content[: len(content) // 2], content[:-1], flipped, foreign):
        path.write_bytes(damaged)
        with pytest.raises(tz.DataError, match="is damaged, or is not a fit"):
            tz.load(path)
    path.write_bytes(content)
    with h5py.File(path, "r+") as file:
        file.attrs["taskzoo_format_version"] = 3
    with pytest.raises(tz.DataError, match="format version 3, and this taskzoo reads up to 2"):
        tz.load(path)


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
@pytest.mark.skipif(sys.platform == "win32", reason="limits on a file's size are POSIX")
@pytest.mark.slow
def test_an_interrupted_save_leaves_the_old_file_intact(path, killed):
    """Past the limit a write fails as on a full disk or, with the signal's default action, kills the process."""
    before = path.read_bytes()
    code = (
        "import resource, signal, sys, taskzoo as tz; fit = tz.load(sys.argv[1]); fit.posterior.to_netcdf();"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if killed else 'SIG_IGN'});"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6));"
        "fit.save(sys.argv[1], rows=False)"
    )
    process = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert path.read_bytes() == before
    if killed:
        assert process.returncode == -signal.SIGXFSZ
    else:
        assert "File too large" in process.stderr
        assert list(path.parent.iterdir()) == [path]
