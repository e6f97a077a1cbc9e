"""The argument parser, and construction of models and methods from its options."""

import argparse
from pathlib import Path
from typing import Any

import taskzoo as tz
from taskzoo.datasets.errors import suggest_name
from taskzoo.inference.result.method import Method

#: Each prior's class, and whether it takes a number of clusters or latent factors after a colon.
_PRIORS = {
    "independent": (tz.priors.Independent, False),
    "pooled": (tz.priors.Pooled, False),
    "shared-mean": (tz.priors.SharedMean, False),
    "task-features": (tz.priors.TaskFeatures, False),
    "clusters": (tz.priors.Clusters, True),
    "gated": (tz.priors.Gated, True),
    "dirichlet-process": (tz.priors.DirichletProcess, False),
    "subspace": (tz.priors.Subspace, True),
    "sparse-sources": (tz.priors.SparseSources, True),
    "sparse-loadings": (tz.priors.SparseLoadings, True),
    "evolving": (tz.priors.Evolving, False),
}
_MIXTURE_PRIORS = ("clusters", "gated", "dirichlet-process")
_METHODS = {"nuts": tz.NUTS, "svi": tz.SVI, "empirical-bayes": tz.EmpiricalBayes}
_PRIORS_HELP = ", ".join(name + ":N" * takes_count for name, (_, takes_count) in _PRIORS.items())


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the `taskzoo` command and its subcommands."""
    parser = argparse.ArgumentParser(prog="taskzoo", description="Bayesian multi-task models.")
    commands = parser.add_subparsers(dest="command", required=True)

    fit = commands.add_parser("fit", help="fit one model, and write it with its tables and a report")
    _add_file_arguments(fit, "a directory")
    group = _add_model_arguments(fit)
    group.add_argument("--prior", default="shared-mean", help=f"{_PRIORS_HELP} (default: shared-mean)")

    compare = commands.add_parser("compare", help="fit several priors and rank them by how well they predict")
    _add_file_arguments(compare, "a directory")
    group = _add_model_arguments(compare)
    default = ["pooled", "independent", "shared-mean"]
    group.add_argument("--priors", nargs="+", default=default, help=f"{_PRIORS_HELP} (default: {' '.join(default)})")
    group.add_argument("--unit", choices=["row", "task"], default="row", help="what to predict (default: row)")
    group.add_argument("--folds", type=int, help="refit on this many folds, instead of leave-one-out scores")

    predict = commands.add_parser("predict", help="predict rows from a saved fit")
    predict.add_argument("fit", type=Path, help="a saved fit, or the directory that holds it")
    _add_file_arguments(predict, "a CSV file")
    predict.add_argument("--of", choices=["target", "mean"], default="target", help="what the interval is for")
    predict.add_argument("--prob", type=float, default=0.9, help="the interval's probability (default: 0.9)")
    predict.add_argument("--new-tasks", action="store_true", help="draw unseen tasks from the population")

    demo = commands.add_parser("demo", help="compare models of bundled data and show the clusters")
    demo.add_argument("--seed", type=int, default=0)
    return parser


def _add_file_arguments(command: argparse.ArgumentParser, output_description: str) -> None:
    command.add_argument("data", help=f"a CSV or Parquet file, or one of: {', '.join(tz.datasets.names())}")
    command.add_argument("--out", type=Path, required=True, help=f"{output_description} to write")
    command.add_argument("--overwrite", action="store_true", help="replace earlier results there")
    group = command.add_argument_group("CSV files")
    group.add_argument("--decimal", choices=[".", ","], help="the decimal mark, if the numbers are ambiguous")
    group.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")


def _add_model_arguments(command: argparse.ArgumentParser) -> Any:
    """Add the column and model options to `command`, and return the group of model options."""
    group = command.add_argument_group("columns (a named data set has defaults)")
    group.add_argument("--task", metavar="COLUMN", help="labels each row's task")
    group.add_argument("--target", metavar="COLUMN", help="the value to predict")
    for flag, help_text in [
        ("--inputs", "one coefficient per task"),
        ("--shared", "one coefficient for all tasks"),
        ("--task-features", "describe the task itself"),
        ("--categorical", "hold labels, even if they look like numbers"),
    ]:
        group.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=help_text)
    group.add_argument("--drop-missing", action="store_true", help="drop rows with a missing value")

    group = command.add_argument_group("model")
    likelihoods = ["gaussian", "gaussian-per-task", "bernoulli", "binomial", "poisson"]
    group.add_argument("--likelihood", choices=likelihoods, help="default: bernoulli for two values, else gaussian")
    group.add_argument("--trials", metavar="COLUMN", help="for a binomial target")
    group.add_argument("--exposure", metavar="COLUMN", help="for a Poisson target")
    group.add_argument("--on", nargs="+", metavar="INPUT", help="the coefficients that clusters differ in")
    group.add_argument("--time", metavar="COLUMN", help="for the evolving prior (default: the tasks' labels)")
    group.add_argument("--method", choices=list(_METHODS), default="nuts", help="default: nuts")
    group.add_argument("--draws", type=int, help="for each chain of NUTS, or in total for the other methods")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--without-rows", action="store_true", help="omit the fitted rows from all output")
    return group


def build_models(options: argparse.Namespace, prior_specs: list[str]) -> dict[str, tz.Model]:
    """Return a model for each of `prior_specs`, such as "clusters:3", with the other settings from `options`."""
    names = {spec.partition(":")[0] for spec in prior_specs}
    for flag, applicable_priors in {"on": _MIXTURE_PRIORS, "time": ("evolving",)}.items():
        if getattr(options, flag) and not names.intersection(applicable_priors) and names <= _PRIORS.keys():
            raise ValueError(f"--{flag} applies only to the prior {' or '.join(applicable_priors)}.")
    return {spec: tz.Model(_build_prior(spec, options), _build_likelihood(options)) for spec in prior_specs}


def build_method(options: argparse.Namespace) -> Method:
    """Return the inference method that `options` selects."""
    return _METHODS[options.method](**({} if options.draws is None else {"draws": options.draws}))


def _build_prior(spec: str, options: argparse.Namespace) -> tz.priors.Prior:
    name, colon, count = spec.partition(":")
    if name not in _PRIORS:
        raise ValueError(f"There is no prior {name!r}. {suggest_name(name, _PRIORS)}")
    prior_class, takes_count = _PRIORS[name]
    is_valid = count.isdecimal() if takes_count else not colon
    if not is_valid:
        raise ValueError(f"Write the prior {spec!r} as {name}{':2, with any positive integer' * takes_count}.")
    keywords = {"on": options.on} if name in _MIXTURE_PRIORS else {"time": options.time} if name == "evolving" else {}
    return prior_class(*([int(count)] if takes_count else []), **keywords)


def _build_likelihood(options: argparse.Namespace) -> tz.likelihoods.Likelihood | None:
    name = options.likelihood or ("binomial" if options.trials else "poisson" if options.exposure else None)
    if bool(options.trials) != (name == "binomial") or (options.exposure and name != "poisson"):
        raise ValueError("The binomial likelihood needs --trials, and only it takes them. --exposure is for poisson.")
    return {
        "gaussian": tz.likelihoods.Gaussian(),
        "gaussian-per-task": tz.likelihoods.Gaussian("per_task"),
        "bernoulli": tz.likelihoods.Bernoulli(),
        "binomial": tz.likelihoods.Binomial(options.trials or ""),
        "poisson": tz.likelihoods.Poisson(options.exposure),
    }.get(name or "")
