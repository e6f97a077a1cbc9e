# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "numba==0.68.1",
#     "nutpie==0.16.11",
#     "pandas==3.1.2",
#     "pymc==6.5.2",
# ]
# ///
"""Correlated per-task coefficients around one mean or several, in PyMC, sampled by nutpie.

The input table has the columns task (from 0), y and then the inputs. The output has a row per draw: chain,
divergent, and the population's mean_j and sd_j, where j = 0 is the intercept. Mixtures also give each task's label_t.
"""

import argparse

import numpy as np
import nutpie
import pandas as pd
import pymc as pm

CHAIN_COUNT = 4
CORE_COUNT = 2


def build_shared_mean_model(table: pd.DataFrame, likelihood: str) -> pm.Model:
    """Return the non-centered model of `table` with `likelihood`: coef_t = mean + diag(sd) chol(R) offset_t."""
    task = table["task"].to_numpy()
    y = table["y"].to_numpy()
    inputs = np.column_stack([np.ones(len(table)), table.drop(columns=["task", "y"])])
    task_count = task.max() + 1
    input_count = inputs.shape[1]

    with pm.Model() as model:
        mean = pm.Normal("mean", 0.0, 2.5, shape=input_count)
        sd = pm.HalfNormal("sd", 1.0, shape=input_count)
        # LKJCholeskyCov samples the covariance's factor, whose rows form funnels when an sd is small.
        correlation_factor = pm.LKJCorr("correlation_factor", n=input_count, eta=2.0)
        offset = pm.Normal("offset", shape=(task_count, input_count))
        coef = mean + offset @ (sd[:, None] * correlation_factor).T
        predictor = (inputs * coef[task]).sum(axis=-1)
        if likelihood == "gaussian":
            pm.Normal("y", predictor, pm.HalfNormal("noise", 1.0), observed=y)
        else:
            pm.Bernoulli("y", logit_p=predictor, observed=y)
    return model


def build_mixture_model(table: pd.DataFrame, cluster_count: int) -> pm.Model:
    """Return the logistic model of `table` with `cluster_count` clusters and marginalized labels.

    A task has one non-centered offset, which all clusters share.
    """
    task = table["task"].to_numpy()
    y = table["y"].to_numpy()
    inputs = np.column_stack([np.ones(len(table)), table.drop(columns=["task", "y"])])
    task_count = task.max() + 1
    input_count = inputs.shape[1]

    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(cluster_count))
        base_mean = pm.Normal("level", 0.0, 2.5, shape=input_count)
        cluster_means = pm.Normal("centres", base_mean, 1.0, shape=(cluster_count, input_count))
        sds = pm.HalfNormal("sds", 1.0, shape=(cluster_count, input_count))
        offset = pm.Normal("offset", shape=(task_count, input_count))
        cluster_logits = []
        for k in range(cluster_count):
            correlation_factor = pm.LKJCorr(f"factor{k}", n=input_count, eta=2.0)
            coef = cluster_means[k] + offset @ (sds[k][:, None] * correlation_factor).T
            row_log_likelihood = pm.logp(pm.Bernoulli.dist(logit_p=(inputs * coef[task]).sum(axis=-1)), y)
            cluster_logits.append(pm.math.zeros(task_count)[task].inc(row_log_likelihood) + pm.math.log(weights[k]))
        label_logits = pm.Deterministic("scores", pm.math.stack(cluster_logits))
        pm.Potential("y", pm.math.logsumexp(label_logits, axis=0).sum())
        mean = pm.Deterministic("mean", weights @ cluster_means)
        pm.Deterministic("sd", pm.math.sqrt(weights @ (sds**2 + (cluster_means - mean) ** 2)))
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("seed", type=int)
    parser.add_argument("likelihood", choices=["gaussian", "bernoulli"])
    parser.add_argument("clusters", type=int)
    parser.add_argument("length", type=int, help="a chain has 1,000 times this many draws")
    options = parser.parse_args(arguments)

    table = pd.read_csv(options.input)
    draw_count = 1000 * options.length
    if options.clusters == 1:
        model = build_shared_mean_model(table, options.likelihood)
    else:
        model = build_mixture_model(table, options.clusters)
    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(
        compiled,
        draws=draw_count,
        chains=CHAIN_COUNT,
        cores=CORE_COUNT,
        seed=options.seed,
        save_warmup=False,
        progress_bar=False,
    )

    columns = {
        "chain": np.repeat(np.arange(CHAIN_COUNT), draw_count),
        "divergent": trace["sample_stats"]["diverging"].to_numpy().ravel().astype(int),
    }
    for name in ("mean", "sd"):
        draws = trace["posterior"][name].to_numpy().reshape(CHAIN_COUNT * draw_count, -1)
        columns |= {f"{name}_{j}": column for j, column in enumerate(draws.T)}
    if options.clusters > 1:
        logits = trace["posterior"]["scores"].to_numpy().reshape(CHAIN_COUNT * draw_count, options.clusters, -1)
        gumbel_noise = np.random.default_rng(options.seed).gumbel(size=logits.shape)
        labels = (logits + gumbel_noise).argmax(1)
        columns |= {f"label_{task}": column for task, column in enumerate(labels.T)}
    pd.DataFrame(columns).to_csv(options.output, index=False)


if __name__ == "__main__":
    main()
