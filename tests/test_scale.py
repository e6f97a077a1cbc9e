"""Padding, minibatches and streamed sufficient statistics give the same results as an in-memory fit of all tasks."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_same_distribution, fit_without_warnings, get_sleepstudy_fit

import taskzoo as tz
from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.density.marginal import ObjectiveOptions, compute_value_and_gradient
from taskzoo.inference.density.padding import get_padded_task_count, pad_problem
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.runtime import compilation
from taskzoo.inference.runtime.progress import Progress

MODEL = tz.Model(tz.priors.SharedMean())
SLEEP = tz.datasets.load_frame("sleepstudy")
ROLES = {"task": "task", "target": "reaction_ms", "inputs": "day"}


def build_problem(model, data):
    return Problem.build(model.resolve(data), model.standardized(data))


def test_data_of_a_similar_size_reuse_the_compiled_sampler():
    def get_sampler_keys():
        return {key for key in compilation._programs if key[0].__name__ == "_advance"}

    method = tz.NUTS(draws=100, warmup=100, max_thin=1)
    fit_without_warnings(MODEL, tz.datasets.load("sleepstudy"), method)
    initial_keys = get_sampler_keys()
    fit_without_warnings(MODEL, tz.TaskData.from_frame(SLEEP.iloc[13:], **ROLES), method)
    assert initial_keys
    assert get_sampler_keys() <= initial_keys


class PerTaskMean(tz.priors.SharedMean):
    def __call__(self, tasks):
        return replace(super().__call__(tasks), mean=np.ones((18, 2)))


@pytest.mark.slow
def test_a_custom_prior_for_a_fixed_number_of_tasks_is_fitted():
    fit = fit_without_warnings(tz.Model(PerTaskMean()), tz.datasets.load("sleepstudy"))
    assert fit.posterior.sizes["task"] == 18


def test_a_custom_prior_is_padded_only_if_it_declares_itself_separable():
    for prior, expected_count in [(tz.priors.SharedMean(), 20), (PerTaskMean(), 18)]:
        problem = build_problem(tz.Model(prior), tz.datasets.load("sleepstudy"))
        assert get_padded_task_count(problem) == expected_count
        assert pad_problem(problem).n_tasks == expected_count


@pytest.mark.slow
def test_minibatches_of_unbalanced_tasks_estimate_the_full_density():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(70), [400, *np.arange(69) % 9 + 1])
    feature = rng.normal(size=70)
    shared = rng.normal(size=len(task))
    intercept = feature + rng.normal(size=70)
    y = rng.logistic(size=len(task)) < intercept[task] + shared
    frame = pd.DataFrame({"task": task, "y": y, "shared": shared, "feature": feature[task]})
    data = tz.TaskData.from_frame(frame, task="task", target="y", shared="shared", task_features="feature")
    problem = build_problem(tz.Model(tz.priors.TaskFeatures(), tz.likelihoods.Bernoulli()), data)
    batches = Minibatches.from_problem(problem, 16, rng)
    expansion_point, other_point = rng.normal(0, 0.3, (2, problem.structure.marginal_latent_count))
    batch_options = batches.build_estimator_options(expansion_point, include_hyperprior=True, progress=Progress())

    def compute_expected(vector):
        return np.r_[compute_value_and_gradient(problem, vector, ObjectiveOptions())]

    def compute_estimates(vector):
        pairs = zip(batches.problems, batch_options, strict=True)
        return np.array([np.r_[compute_value_and_gradient(batch, vector, options)] for batch, options in pairs])

    expected = np.tile(compute_expected(expansion_point), (5, 1))
    np.testing.assert_allclose(compute_estimates(expansion_point), expected, atol=1e-5)
    np.testing.assert_allclose(compute_estimates(other_point).mean(0), compute_expected(other_point), atol=1e-5)
    assert np.median([batch.rows.y.size for batch in batches.problems]) < 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "method"), [(tz.likelihoods.Gaussian(), tz.EmpiricalBayes), (tz.likelihoods.Bernoulli(), tz.SVI)]
)
def test_minibatch_fits_agree_with_full_batch_fits(likelihood, method):
    model = tz.Model(tz.priors.Clusters(2, tied=True, covariance="diagonal"), likelihood)
    given = {"level": [0.0], "centre_offset": [[-1.5], [1.0]], "weights": [0.7, 0.3], "sd": [0.4]}
    data = tz.simulate(model, tasks=1000, rows=12, inputs=0, shared=1, given=given).data
    # The shared input is nonzero in only four tasks, so most minibatches have little or no information about it.
    data = replace(data, shared_x=np.column_stack([data.shared_x[:, 0] * (data.task_index < 4)]))
    full, batched = (fit_without_warnings(model, data, method(draws=1000, batch=batch)) for batch in (1000, 100))
    for name, max_shift, max_log_sd_ratio in [("cluster_mean", 0.3, 0.3), ("shared", 0.3, 0.3), ("coef", 0.3, 0.2)]:
        actual, expected = (fit.posterior[name].to_numpy()[0] for fit in (batched, full))
        assert np.quantile(np.abs(actual.mean(0) - expected.mean(0)) / expected.std(0), 0.99) < max_shift
        assert np.quantile(np.abs(np.log(actual.std(0) / expected.std(0))), 0.9) < max_log_sd_ratio
    assert np.abs(batched.membership() - full.membership()).to_numpy().mean() < 0.02
    if method is tz.EmpiricalBayes:
        assert batched.estimate["log_likelihood"] == pytest.approx(full.estimate["log_likelihood"].item(), abs=0.1)


@pytest.fixture
def stream_sums(tmp_path, monkeypatch):
    """Return a function that writes a frame to two Parquet files and reads its `TaskSums` in small batches."""
    monkeypatch.setattr("taskzoo.datasets.task_sums._ELEMENTS_PER_BATCH", 200)
    monkeypatch.setattr("taskzoo.datasets.task_sums.MAX_LEVELS", 10)

    def stream_sums(frame, **roles):
        for file_index, rows in enumerate(np.array_split(np.arange(len(frame)), 2)):
            frame.iloc[rows].to_parquet(tmp_path / f"{file_index}.parquet")
        return tz.TaskSums.from_parquet(tmp_path, **ROLES | roles)

    return stream_sums


def test_sums_give_the_same_posterior_as_rows(stream_sums, tmp_path):
    fit = tz.fit(MODEL, stream_sums(SLEEP.sample(frac=1, random_state=0)))
    for name in ("coef", "noise", "population_sd"):
        assert_same_distribution(fit.posterior[name], get_sleepstudy_fit().posterior[name])
    assert "no residuals" in repr(fit)
    fit.save(tmp_path / "fit.nc")
    assert tz.load(tmp_path / "fit.nc").predict(SLEEP).equals(fit.predict(SLEEP))
    with pytest.raises(tz.DataError, match="made from sums"):
        fit.loo()


@pytest.mark.slow
def test_sums_and_frames_encode_columns_equally(stream_sums):
    frame = SLEEP.assign(
        reaction_ms=SLEEP["reaction_ms"].mask(SLEEP.index == 100) + 1e9,
        day=pd.Timestamp("2031-05-01") + pd.to_timedelta(SLEEP["day"], "s"),
        ward=np.where(SLEEP.index > 170, "a late level", np.where(SLEEP.index % 3, "b", "c")),
        shift=pd.Categorical(np.where(SLEEP.index % 2, "am", "pm"), ["pm", "am"]),
        fixed=0.1,
        age=SLEEP["task"] % 7,
    ).iloc[9:]
    roles = {"shared": ["ward", "shift", "fixed"], "task_features": "age", "drop_missing": True}
    sums = stream_sums(frame, **roles)
    data = tz.TaskData.from_frame(frame, **ROLES | roles)
    assert (sums.n_rows, sums.data.n_dropped, sums.data.shared) == (170, 1, data.shared)
    model = tz.Model(tz.priors.TaskFeatures())
    actual, expected = (tz.fit(model, source, tz.EmpiricalBayes()).estimate for source in (sums, data))
    assert actual["log_likelihood"] == pytest.approx(expected["log_likelihood"].item(), abs=1e-3)
    np.testing.assert_allclose(actual["coef"].sel(input="day"), expected["coef"].sel(input="day"), rtol=1e-3)


def test_sums_reject_invalid_data_and_unsupported_models(stream_sums):
    with pytest.raises(tz.DataError, match=r"'day'.*row 150"):
        stream_sums(SLEEP.assign(day=SLEEP["day"].mask(SLEEP.index == 150).astype(float)))
    with pytest.raises(tz.DataError, match=r"'dya'.*'day'"):
        stream_sums(SLEEP, inputs="dya")
    with pytest.raises(tz.DataError, match=r"'half' varies within task 308: False in row 0 but True in row"):
        stream_sums(SLEEP.assign(task=308, half=SLEEP.index >= 90), task_features="half")
    for model, frame in [
        (MODEL, SLEEP.assign(reaction_ms=SLEEP["reaction_ms"] > 300)),
        (replace(MODEL, hidden=tz.HiddenLayer(1)), SLEEP),
    ]:
        with pytest.raises(tz.DataError, match="only for a Gaussian"):
            tz.fit(model, stream_sums(frame))


@pytest.mark.slow
def test_chunks_concatenate_to_the_task_variables_of_the_posterior():
    model = tz.Model(tz.priors.DirichletProcess(), tz.likelihoods.Gaussian("per_task"))
    data = tz.TaskData.from_frame(SLEEP.iloc[:150], task="task", target="reaction_ms")
    fit = fit_without_warnings(model, data, tz.NUTS(chains=2, draws=50, warmup=50, max_thin=1))
    chunks = list(fit.chunks(4))
    assert [chunk.sizes["task"] for chunk in chunks] == [4, 4, 4, 3]
    assert "posterior" not in vars(fit)
    assert xr.concat(chunks, "task").equals(fit.posterior[["task_noise", "assignment", "coef"]])
    with warnings.catch_warnings(action="ignore", category=tz.ConvergenceWarning):
        adapted = fit.adapt(SLEEP.iloc[150:])
    assert xr.concat(adapted.chunks(2), "task").equals(adapted.posterior)
    with pytest.raises(ValueError, match="at least 1"):
        fit.chunks(0)


def test_chunks_of_new_tasks_concatenate_to_their_posterior():
    adapted = get_sleepstudy_fit().adapt(SLEEP.assign(task=SLEEP["task"] + 1000).iloc[150:])
    assert xr.concat(adapted.chunks(2), "task")["coef"].equals(adapted.posterior["coef"])


@pytest.mark.slow
def test_empirical_bayes_converges_on_a_billion_rows(stream_sums):
    model = tz.Model(tz.priors.Clusters(3))
    given = {"centre_offset": [[-1.5, 0], [1.5, 0], [0, 2]], "sd": np.full((3, 2), 0.3), "weights": [0.5, 0.3, 0.2]}
    data = tz.simulate(model, tasks=200, rows=50, inputs=1, given=given).data
    sums = stream_sums(pd.DataFrame({"task": data.task_index, "day": data.x[:, 1], "reaction_ms": data.y}))
    fit = fit_without_warnings(model, replace(sums, products=100_000 * sums.products), tz.EmpiricalBayes(draws=30))
    assert fit.diagnose().figures["shortfall"] < 0.01
