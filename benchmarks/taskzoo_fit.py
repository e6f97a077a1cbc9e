"""One default fit in a process of its own, with the same arguments, input and output as the scripts in peers/."""

import argparse
import io

import numpy as np
import pandas as pd
from common import parse_options

import taskzoo as tz

_DRY_RUN_INPUT = "task,y,x\n0,0.1,1\n0,0.7,2\n1,0.4,1\n1,0.2,2\n"


def build_model(name, cluster_count, *, has_features):
    """Return the model `name`, with `cluster_count` clusters that are gated if the data `has_features`."""
    if name == "smtl1":
        return tz.zoo.smtl1()
    if name == "smtl2":
        return tz.zoo.smtl2()
    if cluster_count == 1:
        return tz.Model(tz.priors.SharedMean())
    prior_class = tz.priors.Gated if has_features else tz.priors.Clusters
    return tz.Model(prior_class(cluster_count, shift=False))


def tabulate_draws(fit, *, include_moments):
    """Return the output columns for `fit`. `include_moments` adds the population's means and standard deviations."""
    posterior = fit.posterior
    chain = np.repeat(np.arange(posterior.sizes["chain"]), posterior.sizes["draw"])
    # Only the sum of this column is read, so the divergences are assigned to the first draws.
    is_divergent = np.arange(len(chain)) < fit.diagnose().figures["divergences"]
    columns = {"chain": chain, "divergent": is_divergent.astype(int)}
    variables = {"mean": "population_mean", "sd": "population_sd"} if include_moments else {}
    if "assignment" in posterior:
        variables["label"] = "assignment"
    for prefix, variable in variables.items():
        draws = posterior[variable].to_numpy().reshape(len(chain), -1)
        columns |= {f"{prefix}_{index}": column for index, column in enumerate(draws.T)}
    return columns


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="?", help="a CSV file with the columns task (from 0), y and the inputs")
    parser.add_argument("output", nargs="?", help="the CSV file to write, with one row per draw")
    parser.add_argument("seed", nargs="?", type=int, default=0)
    model_names = ["gaussian", "bernoulli", "smtl1", "smtl2", "likelihood"]
    parser.add_argument("model", nargs="?", choices=model_names, default="gaussian")
    parser.add_argument("clusters", nargs="?", type=int, default=1)
    parser.add_argument("length", nargs="?", help="unused")
    dry_run_defaults = {"input": io.StringIO(_DRY_RUN_INPUT), "output": io.StringIO()}
    with parse_options(parser, arguments, required=["input", "output"], **dry_run_defaults) as options:
        table = pd.read_csv(options.input)
        features = ["feature"] if "feature" in table else []
        inputs = table.columns[2:].drop(features)
        data = tz.TaskData.from_frame(table, task="task", target="y", inputs=inputs, task_features=features)
        model = build_model(options.model, options.clusters, has_features=bool(features))
        if options.model == "likelihood":
            fit = tz.fit(model, data, tz.EmpiricalBayes(hyperprior=False), seed=options.seed)
            columns = {"log_likelihood": [fit.estimate["log_likelihood"].item()]}
        else:
            fit = tz.fit(model, data, tz.NUTS(), seed=options.seed)
            columns = tabulate_draws(fit, include_moments=not options.model.startswith("smtl"))
        pd.DataFrame(columns | {"ok": fit.diagnose().ok}).to_csv(options.output, index=False)


if __name__ == "__main__":
    main()
