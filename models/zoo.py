"""Models from the literature, by name. Each function also takes the keywords of `Model` and of its prior."""

from dataclasses import fields
from typing import Any

from taskzoo.models import priors
from taskzoo.models.hidden import HiddenLayer
from taskzoo.models.likelihoods import Bernoulli, Gaussian
from taskzoo.models.model import Model


def bakker_heskes(
    clusters: int = 1, gated: bool = False, units: int = 2, activation: str = "tanh", **keywords: Any
) -> Model:
    """Return the model of Bakker and Heskes (2003), JMLR 4, 83-99: Gaussian targets and a shared hidden layer.

    Args:
        clusters: the number of clusters. The prior is `SharedMean` for one, and `Clusters` for more.
        gated: whether cluster weights depend on the task features. The prior is then `Gated(shift=False)`.
        units: the number of hidden units.
        activation: "tanh" or "linear".
        keywords: further arguments of `Model` or of the prior.
    """
    if gated and clusters < 2:
        raise ValueError("gated=True needs several clusters. Pass clusters=2 or more.")
    settings = {"likelihood": Gaussian(), "hidden": HiddenLayer(units, activation), **keywords}
    if gated:
        return _build_model(priors.Gated, {"k": clusters, "shift": False, **settings})
    if clusters == 1:
        return _build_model(priors.SharedMean, settings)
    return _build_model(priors.Clusters, {"k": clusters, **settings})


def smtl1(**keywords: Any) -> Model:
    """Return SMTL-1 of Xue, Liao, Carin and Krishnapuram (2007), JMLR 8, 35-63: logistic regression on raw inputs, with

        coef_t ~ G,   G ~ DP(alpha, N(0, 10 I)),   alpha ~ Gamma(0.05, 0.05).

    `keywords` are further arguments of `Model` or of `DirichletProcess`.
    """
    defaults = {
        "concentration": priors.Gamma(0.05, 0.05),
        "base": priors.Normal(0.0, 10**0.5),
        "likelihood": Bernoulli(),
        "standardize": False,
    }
    return _build_model(priors.DirichletProcess, defaults | keywords)


def smtl2(**keywords: Any) -> Model:
    """Return SMTL-2, which is `smtl1(**keywords)` with a learned base measure N(mean, Sigma):

    1 / Sigma_jj ~ Gamma(0.01, 0.001),   mean ~ N(0, Sigma / 0.01).
    """
    return smtl1(**{"base": priors.NormalGamma(0.01, 0.001, 0.01), **keywords})


def _build_model(prior_type: type[priors.Prior], keywords: dict[str, Any]) -> Model:
    """Return a model that takes those of `keywords` that are fields of `Model`. `prior_type` takes the others."""
    model_fields = {field.name for field in fields(Model)}
    model_keywords = {name: value for name, value in keywords.items() if name in model_fields}
    prior_keywords = {name: value for name, value in keywords.items() if name not in model_fields}
    return Model(prior_type(**prior_keywords), **model_keywords)
