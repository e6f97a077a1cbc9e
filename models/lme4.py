"""The equivalent R call of a model that lme4 or base R can express."""

import re
from collections.abc import Iterable

from taskzoo.datasets import TaskData
from taskzoo.models.likelihoods import Bernoulli, Binomial, Gaussian, Poisson
from taskzoo.models.model import Model
from taskzoo.models.priors import Independent, Pooled, SharedMean, TaskFeatures

#: The `family` argument of `glm` and `glmer`. A Gaussian model uses `lm` or `lmer`, which take none.
_R_FAMILIES = {Gaussian: None, Bernoulli: "binomial", Binomial: "binomial", Poisson: "poisson"}


def format_lme4_formula(model: Model, data: TaskData) -> str | None:
    """Return the R call for `model` on the columns of `data`, or None if there is none.

    The call has the same likelihood and the same distribution of the tasks' coefficients, but no hyperpriors.
    """
    prior = model.prior
    likelihood = model.resolved_likelihood
    has_shared_noise = getattr(likelihood, "noise", "shared") == "shared"
    if model.hidden is not None or type(likelihood) not in _R_FAMILIES or not has_shared_noise:
        return None

    task = _quote_name(data.task)
    target = _quote_name(data.target)
    inputs, shared, features = ([_quote_name(name) for name in names] for names in data.source_columns)
    offset_terms = []
    if isinstance(likelihood, Binomial):
        target = f"cbind({target}, {_quote_name(likelihood.trials)} - {target})"
    if isinstance(likelihood, Poisson) and likelihood.exposure is not None:
        offset_terms = [f"offset(log({_quote_name(likelihood.exposure)}))"]

    fixed_terms = [*inputs, *shared]
    random_terms = []
    remark = ""
    if type(prior) is Independent:
        fixed_terms = ["0", f"factor({task})", *(f"factor({task}):{name}" for name in inputs), *shared]
    elif isinstance(prior, SharedMean | TaskFeatures) and type(prior) in (SharedMean, TaskFeatures):
        is_diagonal = prior.covariance == "diagonal" and bool(inputs)
        random_terms = [f"({' + '.join(['1', *inputs])} {'||' if is_diagonal else '|'} {task})"]
        remark = ", with the inputs numeric and centered" if is_diagonal else ""
        if isinstance(prior, TaskFeatures):
            fixed_terms = [" * ".join(_format_sum(names) for names in (inputs, features) if names), *shared]
    elif type(prior) is not Pooled:
        return None
    r_family = _R_FAMILIES[type(likelihood)]
    function = ("g" if r_family else "") + ("lmer" if random_terms else "lm")
    terms = " + ".join([*fixed_terms, *offset_terms, *random_terms]) or "1"
    return f"{function}({target} ~ {terms}{f', family = {r_family}' if r_family else ''}){remark}"


def _quote_name(name: str) -> str:
    """Return `name` in backticks, unless it is a syntactic R name."""
    return name if re.fullmatch(r"[A-Za-z][\w.]*", name) else f"`{name}`"


def _format_sum(names: Iterable[str]) -> str:
    """Return the sum of `names`, in parentheses if it has several terms."""
    text = " + ".join(names)
    return f"({text})" if " + " in text else text
