"""The `demo` command: fit, diagnose and compare models of a bundled data set, and summarize the clusters."""

import textwrap
import warnings

import pandas as pd

import taskzoo as tz
from taskzoo.cli.commands import SCORE_COLUMNS


def run_demo(seed: int = 0) -> None:
    """Print the analysis of the cheese data set, with every fit started from `seed`."""
    data = tz.datasets.load("cheese")
    _print_section("Weekly sales of one cheese at 88 retailers. Do they differ in how sales respond to price?", data)
    likelihood = tz.likelihoods.Gaussian(noise="per_task")
    priors = {
        "pooled": tz.priors.Pooled(),
        "independent": tz.priors.Independent(),
        "shared mean": tz.priors.SharedMean(),
        "3 clusters": tz.priors.Clusters(3, on=["log_price"]),
    }
    fits = {}
    for name, prior in priors.items():
        print(f"Fitting: {name}", flush=True)
        fits[name] = tz.fit(tz.Model(prior, likelihood), data, seed=seed)

    # The column diag_elpd reports the same information as these warnings.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The scores of")
        comparison = tz.compare(fits, unit="row")
    _print_section("\nWhich model best predicts another week? Higher elpd is better.", comparison[SCORE_COLUMNS])

    fit = fits["3 clusters"]
    elasticity = fit.clusters().xs("log_price", level="input")
    columns = ["n_tasks", "mean", "lower", "upper", "spread", "evidence"]
    _print_section("Price elasticity by cluster:", elasticity[columns])
    ranks = fit.rank("log_price").join(fit.partition(confidence=True))
    _print_section("The retailers least and most sensitive to price:", pd.concat([ranks.head(3), ranks.tail(3)]))
    _print_section("Diagnosis of the clustered fit:", fit.diagnose())


def _print_section(heading: str, value: object) -> None:
    text = value.round(2).to_string() if isinstance(value, pd.DataFrame) else repr(value)
    print(heading, textwrap.indent(text, "  "), "", sep="\n", flush=True)
