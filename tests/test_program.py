"""The generative program under stock NumPyro, and taskzoo's inference against it.

Stock NumPyro dispatches many operations eagerly, each of which compiles, so it runs inside one compiled function here.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_mean, assert_same_distribution, fit_without_warnings
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.reparam import Reparam
from scipy import stats
from scipy.special import expit

import taskzoo as tz
from taskzoo.inference.runtime.compilation import jit_to_numpy
from taskzoo.models.hidden import compute_linear_predictor
from taskzoo.models.priors.sources import sample_loadings

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::FutureWarning")]

P = tz.priors
L = tz.likelihoods


def run_stock_nuts(program, y):
    """Return the draws of one long chain, split into two halves for the Monte Carlo error."""

    def run_chain(key):
        kernel = NUTS(program, target_accept_prob=0.9)
        mcmc = MCMC(kernel, num_warmup=500, num_samples=3000, progress_bar=False)
        mcmc.run(key, y=y)
        return mcmc.get_samples()

    samples = jit_to_numpy(run_chain)(jax.random.key(0))
    return {name: draws.reshape(2, 1500, *draws.shape[1:]) for name, draws in samples.items()}


def sample_prior(program, draw_count):
    """Return `draw_count` draws of every site of `program`."""
    return jit_to_numpy(Predictive(program, num_samples=draw_count).__call__)(jax.random.key(0))


class NonCenteredReparam(Reparam):
    """The non-centered parameterization of a diagonal or multivariate Gaussian site."""

    def __call__(self, name, distribution, obs):
        noise = numpyro.sample(f"{name}_noise", dist.Normal(0, 1).expand(distribution.event_shape).to_event(1))
        distribution = getattr(distribution, "base_dist", distribution)
        while isinstance(distribution, dist.Independent):
            distribution = distribution.base_dist
        if isinstance(distribution, dist.Normal):
            return None, distribution.loc + distribution.scale * noise
        return None, distribution.loc + (distribution.scale_tril @ noise[..., None])[..., 0]


def reparameterize_coefficients(program):
    return numpyro.handlers.reparam(program, {"coef": NonCenteredReparam()})


def make_data(likelihood, row_counts, *, mean, sd):
    """Return data with coef_t ~ N(`mean`, diag(`sd`^2)), `row_counts[t]` rows in task t, and one task feature.

    Two samplers must agree on any data, and NumPy generates them without compiling each prior a third time.
    """
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(len(row_counts)), row_counts)
    coef = rng.normal(mean, sd, (len(row_counts), len(mean)))
    x = rng.normal(size=(len(task), len(mean) - 1))
    features = rng.normal(size=len(row_counts))
    columns = {"trials": rng.integers(5, 15, len(task)), "hours": rng.uniform(0.5, 2, len(task))}
    eta = coef[task, 0] + (coef[task, 1:] * x).sum(1)
    match likelihood:
        case L.Bernoulli():
            y = rng.binomial(1, expit(eta))
        case _:
            y = rng.normal(eta)
    return tz.TaskData.from_arrays(x, y, task, task_features=features[task], columns=columns)


#: The prior, the likelihood, and the site values from which the data are simulated.
LIKELIHOOD_CASES = {
    "per-task noise": (P.TaskFeatures(), L.Gaussian("per_task"), {"mean": [0.5, -1], "sd": [0.6, 0.4], "noise": 1.0}),
    "bernoulli": (P.SharedMean(), L.Bernoulli(), {"mean": [-1.0, 1.0], "sd": [1.0, 0.5]}),
    "binomial": (P.Independent(1.5), L.Binomial("trials"), {}),
    "poisson": (P.SharedMean(covariance="diagonal"), L.Poisson("hours"), {"mean": [0.5, 0.3], "sd": [0.7, 0.2]}),
}


@pytest.mark.parametrize("name", LIKELIHOOD_CASES)
@pytest.mark.slow
def test_likelihoods_agree_with_stock_nuts(name):
    prior, likelihood, given = LIKELIHOOD_CASES[name]
    model = tz.Model(prior, likelihood, standardize=False)
    row_counts = [1, 3, 5, 8, 8, 12, 20, 30]
    data = tz.simulate(model, tasks=8, rows=row_counts, shared=1, task_features=1, given=given | {"shared": [0.5]}).data
    expected = run_stock_nuts(reparameterize_coefficients(model.program(data)), data.y)
    posterior = tz.fit(model, data).posterior
    assert_same_distribution(posterior["coef"], expected["coef"])
    assert_same_distribution(posterior["shared"], expected["shared"])
    for variable, site in {"population_sd": "sd", "noise": "noise", "feature_effect": "trend"}.items():
        if site in expected:
            assert_same_distribution(posterior[variable], expected[site])


RING_EDGES = [(task, (task + 1) % 8) for task in range(8)]
PRIOR_CASES = {
    "subspace": (P.Subspace(2), L.Gaussian(1.0)),
    "sparse factor scores": (P.SparseSources(1), L.Bernoulli()),
    "sparse loadings": (P.SparseLoadings(2), L.Gaussian(1.0)),
    "random walk": (P.Evolving(sd_scale=0.5), L.Bernoulli()),
    "autoregressive factor": (P.Evolving(rank=1, stationary=True, scatter=False), L.Gaussian(1.0)),
    "graph": (P.Graph(RING_EDGES, scatter=True), L.Bernoulli()),
    "clustered factor scores": (P.DirichletProcess(1.0, rank=1, scatter=True, truncation=12), L.Gaussian(1.0)),
}


@pytest.mark.parametrize("name", PRIOR_CASES)
@pytest.mark.slow
def test_structured_priors_agree_with_stock_nuts(name):
    prior, likelihood = PRIOR_CASES[name]
    model = tz.Model(prior, likelihood, standardize=False)
    data = make_data(likelihood, [1, 2, 3, 4, 5, 6, 8, 10], mean=[0.3, -0.5, 0.5], sd=[1.0, 0.7, 0.7])
    program = model.program(data)
    # In the first of these, "coef" is deterministic. In the second, it depends on the enumerated cluster.
    if name not in ("autoregressive factor", "clustered factor scores"):
        program = reparameterize_coefficients(program)
    assert_same_distribution(tz.fit(model, data).posterior["coef"], run_stock_nuts(program, data.y)["coef"])


@pytest.mark.parametrize("name", PRIOR_CASES)
@pytest.mark.slow
def test_structured_priors_simulate_targets_from_their_coefficients(name):
    prior, _ = PRIOR_CASES[name]
    data, truth, _ = tz.simulate(tz.Model(prior, L.Gaussian(0.01), standardize=False), tasks=8, rows=5, inputs=2)
    coef = truth["coef"].to_numpy()
    assert coef.std(0).min() > 0
    np.testing.assert_allclose(data.y, (coef[data.task_index] * data.x).sum(1), atol=0.05)


@pytest.mark.slow
def test_gated_clusters_agree_with_stock_nuts():
    model = tz.Model(P.Gated(2, on=["x0"], tied=True, shift=False), standardize=False)
    given = {"sd": [1.0, 0.7], "noise": 0.5, "mean": [0.0], "level": [0.0], "centre_offset": [[-1.0], [1.0]]}
    data = tz.simulate(model, tasks=10, rows=8, task_features=1, given=given).data
    expected = run_stock_nuts(model.program(data), data.y)
    posterior = tz.fit(model, data).posterior
    assert_same_distribution(posterior["coef"], expected["coef"])
    assert_same_distribution(posterior["noise"], expected["noise"])
    assert_same_distribution(posterior["cluster_sd"].isel(cluster=0), expected["sd"])


@pytest.mark.slow
def test_logistic_tanh_layer_agrees_with_stock_nuts():
    model = tz.Model(P.SharedMean(covariance="diagonal"), L.Bernoulli(), tz.HiddenLayer(1), standardize=False)
    data = make_data(L.Bernoulli(), [15] * 6, mean=[0.0, 1.5, -0.75], sd=[0.5, 0.4, 0.2])
    expected = run_stock_nuts(reparameterize_coefficients(model.program(data)), data.y)
    probabilities = tz.fit(model, data).sample_predictions(of="mean")
    assert_same_distribution(probabilities[..., ::9], expit(expected["eta"][..., ::9]))


class LogisticIntercepts(P.Prior):
    """A user-defined prior with a per-task latent."""

    def __call__(self, tasks):
        width = numpyro.sample("width", dist.LogNormal(0.0, 0.5))
        with numpyro.plate(P.TASK_PLATE, tasks.n_tasks):
            deviation = numpyro.sample("deviation", dist.Logistic(0.0, 1.0))
        return P.Law(width * deviation[:, None])


@pytest.mark.slow
def test_user_defined_prior_agrees_with_stock_nuts_under_nuts_and_svi():
    model = tz.Model(LogisticIntercepts(), L.Gaussian(1.0), standardize=False)
    data = tz.simulate(model, tasks=25, rows=3, inputs=0).data
    expected = run_stock_nuts(model.program(data), data.y)
    assert_same_distribution(tz.fit(model, data).posterior["coef"], expected["coef"])
    svi_width = fit_without_warnings(model, data, tz.SVI()).posterior["width"]
    assert abs(svi_width.mean() - expected["width"].mean()) < 0.2 * expected["width"].std()


@pytest.mark.parametrize("prior", [P.Pooled(), P.SharedMean(), P.Gated(3), P.DirichletProcess(on="day")])
@pytest.mark.slow
def test_program_simulates_observes_and_renders(prior):
    frame = tz.datasets.load_frame("sleepstudy").sample(frac=1, random_state=0)
    frame["code"] = frame["task"] % 7
    data = tz.TaskData.from_frame(frame, task="task", target="reaction_ms", inputs="day", task_features="code")
    model = tz.Model(prior)
    program = model.program(data)
    rows = model.standardized(data)
    draws = sample_prior(program, 100)
    assert draws["cluster"].shape == (100, 18)
    eta = (draws["coef"][:, data.task_index] * rows.x).sum(-1)
    residuals = (draws["y"] - eta) / draws["noise"][:, None]
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 1e-4

    def check_observed_site():
        trace = numpyro.handlers.trace(numpyro.handlers.seed(program, 0)).get_trace(y=rows.y)
        assert trace["y"]["is_observed"]
        np.testing.assert_allclose(trace["y"]["value"], stats.zscore(frame["reaction_ms"]))

    jax.eval_shape(check_observed_site)
    assert "coef" in numpyro.render_model(program, model_kwargs={"y": rows.y}).source


@pytest.mark.parametrize("hidden", [None, tz.HiddenLayer(2)], ids=["no hidden layer", "tanh"])
def test_linear_predictor_matches_its_definition_in_numpy_and_jax(hidden):
    """For 2 batch entries, 5 rows, 3 inputs (or a constant and 2 units), 4 shared inputs and 6 draws."""
    rng = np.random.default_rng(0)
    shapes = {"x": (5, 3), "coef": (2, 3, 6), "hidden_weights": (3, 2, 6), "shared_x": (5, 4), "shared_coef": (4, 6)}
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    arrays["x"][:, 0] = 1
    expected = np.empty((2, 5, 6))
    for batch, row, draw in np.ndindex(expected.shape):
        inputs = arrays["x"][row]
        if hidden is not None:
            inputs = np.r_[1, np.tanh(inputs @ arrays["hidden_weights"][..., draw])]
        shared_term = arrays["shared_x"][row] @ arrays["shared_coef"][:, draw]
        expected[batch, row, draw] = inputs @ arrays["coef"][batch, :, draw] + shared_term

    def compute_eta(arrays):
        return compute_linear_predictor(**arrays, hidden=hidden)

    assert isinstance(compute_eta(arrays), np.ndarray)
    np.testing.assert_allclose(compute_eta(arrays), expected, atol=1e-12)
    np.testing.assert_allclose(jax.jit(compute_eta)(arrays), expected, atol=1e-12)


@pytest.mark.slow
def test_triangular_loadings_preserve_the_distribution_of_their_product():
    axes = stats.ortho_group.rvs(4, random_state=0)
    tasks = P.Tasks(np.zeros((1, 0)), inputs=("a", "b", "c", "d"), n_shared=0, n_raw_inputs=4, axes=axes)
    loadings = sample_prior(lambda: sample_loadings(1 / tasks.coefficient_scales, 3, tasks), 4000)["loadings"]
    products = (loadings @ loadings.mT).reshape(2, -1, 4, 4)
    gaussian_loadings = np.random.default_rng(0).normal(size=(2, 9000, 4, 3))
    assert_same_distribution(products, gaussian_loadings @ gaussian_loadings.mT)


@pytest.mark.slow
def test_stick_breaking_is_accurate_for_a_tiny_concentration():
    """Two tasks share a cluster with probability E[1 / (1 + alpha)]."""
    data = tz.TaskData.from_arrays(None, [0, 1], [0, 1])
    draws = sample_prior(tz.zoo.smtl1(truncation=100).program(data), 4000)
    alpha_quantiles = stats.gamma.ppf((np.arange(10**4) + 0.5) / 10**4, 0.05, scale=20)
    is_coclustered = draws["cluster"][:, 0] == draws["cluster"][:, 1]
    assert_mean(is_coclustered.reshape(2, -1), np.mean(1 / (1 + alpha_quantiles)))
    assert 0 <= draws["leftover"].mean() < 0.01


def test_simulated_truth_is_in_the_units_of_the_data():
    frame = tz.datasets.load_frame("cheese")
    template = tz.TaskData.from_frame(frame, task="task", target="volume", inputs="price", shared="display")
    model = tz.Model(P.Independent())
    data, truth, _ = tz.simulate(model, template, given={"noise": 1e-9})
    task_term = (truth["coef"].to_numpy()[data.task_index] * data.x).sum(1)
    expected = task_term + data.shared_x @ truth["shared"].to_numpy()
    np.testing.assert_allclose(data.y, expected, atol=1e-3)
    np.testing.assert_allclose(truth["mean"], expected, atol=1e-6)
    with pytest.raises(ValueError, match="Did you mean 'noise'"):
        tz.simulate(model, template, given={"nois": 1.0})
