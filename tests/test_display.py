"""Text and HTML representations of data, models and fits, and prior predictive draws."""

import arviz as az
import jax
import numpy as np
import pytest
from helpers import assert_mean, get_sleepstudy_fit
from test_contract import PRIORS

import taskzoo as tz
from taskzoo.inference.density.unconstrained import constrain_latents
from taskzoo.models.lme4 import format_lme4_formula

P = tz.priors
L = tz.likelihoods


def test_a_model_prints_as_its_equations():
    assert repr(tz.Model(P.SharedMean(sd_scale=0.3, mean_scale=[1, 2]), L.Bernoulli())).splitlines() == [
        "Model: SharedMean prior, for a row of task t, in standardized units",
        "           y ~ Bernoulli(sigmoid(eta))",
        "         eta = coef[t] . (1, x) + shared . z",
        "     coef[t] ~ N(mean, covariance)",
        "        mean ~ N(0, (1, 2)^2)",
        "  covariance = diag(sd) R diag(sd)",
        "          sd ~ HalfNormal(0.3)",
        "           R ~ LKJ(2)",
        "      shared ~ N(0, 2.5^2)",
    ]
    assert "in raw units" in repr(tz.zoo.smtl2())
    assert "precision ~ Gamma(0.01, 0.001)" in repr(tz.zoo.smtl2())


@pytest.fixture(scope="module")
def nine_task_data():
    """Data with every column role, and with the task labels that the graph in `PRIORS` names."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(9), 4)
    x = rng.normal(size=(len(task), 2))
    y = rng.normal(size=len(task))
    shared = rng.normal(size=len(task))
    return tz.TaskData.from_arrays(x, y, task, shared=shared, task_features=rng.normal(size=9)[task])


def find_live_inputs(jaxpr):
    """Return for each input of `jaxpr` whether a non-empty output depends on it."""
    live_ids = {id(variable) for variable in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if any(id(output) in live_ids and output.aval.size for output in equation.outvars):
            live_ids |= set(map(id, equation.invars))
    return [id(variable) in live_ids for variable in jaxpr.invars]


@pytest.mark.parametrize(
    "prior", [*PRIORS, P.DirichletProcess(1.0, P.Normal(), on="x0")], ids=lambda prior: type(prior).__name__
)
def test_a_hyperparameter_is_printed_if_and_only_if_the_program_uses_it(prior, nine_task_data, float64):
    model = tz.Model(prior, L.Gaussian("per_task")).resolve(nine_task_data)
    tasks = model.standardized(nine_task_data).with_graph(model.prior.link(nine_task_data, None)).tasks
    leaves, tree_structure = jax.tree.flatten(model)
    sentinels = [1.111 + index for index in range(len(leaves))]
    text = repr(jax.tree.unflatten(tree_structure, sentinels))

    def sample_population(leaves):
        traced_model = jax.tree.unflatten(tree_structure, leaves)
        distribution, latents = constrain_latents(lambda: traced_model.sample_population(tasks), None, None)
        return jax.tree.leaves((distribution, latents.values, latents.task_values, latents.log_prior))

    jaxpr = jax.make_jaxpr(sample_population)(sentinels).jaxpr
    assert [f"{value:.4g}" in text for value in sentinels] == find_live_inputs(jaxpr)


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        (tz.Model(P.SharedMean()), "lmer(y ~ x + `my z` + (1 + x | task))"),
        (tz.Model(P.TaskFeatures(), L.Poisson("n")), "glmer(y ~ x * f + `my z` + offset(log(n)) + (1 + x | task), f"),
        (tz.Model(P.Pooled(), L.Binomial("n")), "glm(cbind(y, n - y) ~ x + `my z`, family = binomial)"),
        (tz.Model(P.Independent()), "lm(y ~ 0 + factor(task) + factor(task):x + `my z`)"),
        (tz.Model(P.SharedMean(covariance="diagonal")), "lmer(y ~ x + `my z` + (1 + x || task)), with the inputs"),
        (tz.Model(P.SharedMean(), L.Gaussian("per_task")), "None"),
        (tz.Model(P.Clusters(2)), "None"),
        (tz.zoo.bakker_heskes(), "None"),
    ],
)
def test_the_r_formula_matches_the_model(model, formula):
    roles = {"inputs": "x", "shared": {"my z": [1, 0, 1]}, "task_features": {"f": [1, 1, 2]}, "columns": {"n": [5] * 3}}
    data = tz.TaskData.from_arrays([1, 2, 4], [0, 1, 2], [0, 0, 1], **roles)
    assert str(format_lme4_formula(model.resolve(data), data)).startswith(formula)


def test_html_escapes_user_text():
    data = tz.TaskData.from_arrays([1, 2], [0, 3], [0, 1], inputs="<script>")
    for value in (data, tz.Model(P.Clusters(2, on="<script>"))):
        assert "&lt;script&gt;" in value._repr_html_()
        assert "<script>" not in value._repr_html_()


def test_the_html_of_a_fit_has_its_formula_diagnosis_and_summary():
    page = get_sleepstudy_fit()._repr_html_()
    assert "lmer(reaction_ms ~ day + (1 + day | task))" in page
    assert "Inference worked" in page
    assert "population_sd[day]" in page


@pytest.mark.slow
def test_prior_predictive_draws_are_in_the_targets_units():
    data = tz.datasets.load("sleepstudy")
    tree = tz.prior_predictive(tz.Model(P.SharedMean()), data, draws=2000)
    y = tree["prior_predictive"]["reaction_ms"].to_numpy().reshape(2, 1000, -1)[..., [0, 4]]
    # The variances of the population mean, the random effects and the noise add.
    standardized_day = (np.array([0, 4]) - 4.5) / np.arange(10).std()
    variance = (2.5**2 + 1) * (1 + standardized_day**2) + 1
    assert_mean((y - data.y.mean()) ** 2, data.y.var() * variance)
    np.testing.assert_allclose(tree["prior"]["mean"][0, :, 4], tree["prior"]["coef"][0, :, 0].to_numpy() @ [1, 4])
    assert az.plot_ppc_dist(tree, group="prior_predictive", backend="none").viz
