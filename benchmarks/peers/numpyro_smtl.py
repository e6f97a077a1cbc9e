"""SMTL-1 and SMTL-2 (Xue, Liao, Carin and Krishnapuram, 2007) under plain NumPyro NUTS.

The input table has the columns task (from 0), y (0 or 1) and then the inputs. The output has a row per draw:
chain, divergent, each task's label_t, and concentration.
"""

import argparse
import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro.infer import MCMC, NUTS

CHAIN_COUNT = 4


def sample_log_weights(concentration: Array, cluster_count: int) -> Array:
    """Return the log weights of a Dirichlet process with `concentration`, truncated at `cluster_count` clusters.

    The last cluster takes the remaining mass. A stick fraction v ~ Beta(1, concentration) has
    -log(1 - v) ~ Exponential(concentration). This form stays finite at small concentrations, where v rounds to one.
    """
    log_complement = -numpyro.sample("stick", dist.Exponential().expand([cluster_count - 1])) / concentration
    log_fraction = jnp.log(-jnp.expm1(log_complement))
    return jnp.pad(log_fraction, (0, 1)) + jnp.pad(jnp.cumsum(log_complement), (1, 0))


def smtl_model(inputs: np.ndarray, y: np.ndarray, task: np.ndarray, learn_base: bool) -> None:
    """Logistic regressions of `y` on `inputs` by `task`, equal within a cluster, with the labels marginalized.

    `learn_base` gives the base measure a normal-gamma hyperprior, as in SMTL-2.
    """
    task_count = int(task.max()) + 1
    input_count = inputs.shape[1]
    concentration = numpyro.sample("concentration", dist.Gamma(0.05, 0.05))
    log_weights = sample_log_weights(concentration, task_count)

    if learn_base:
        scale = numpyro.sample("precision", dist.Gamma(0.01, 0.001).expand([input_count])) ** -0.5
        mean = numpyro.sample("mean", dist.Normal(0.0, scale / np.sqrt(0.01)))
    else:
        mean = 0.0
        scale = np.sqrt(10.0)
    # Most clusters are empty, and in the centered parameterization their means would form a funnel with the scale.
    cluster_means = mean + scale * numpyro.sample("offset", dist.Normal().expand([task_count, input_count]))

    row_log_likelihood = jax.nn.log_sigmoid((2 * y - 1)[:, None] * inputs @ cluster_means.T)
    label_logits = log_weights + jax.ops.segment_sum(row_log_likelihood, task, task_count)
    numpyro.deterministic("label_logits", label_logits)
    numpyro.factor("y", jax.nn.logsumexp(label_logits, axis=-1).sum())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("seed", type=int)
    parser.add_argument("model", choices=["smtl1", "smtl2"])
    parser.add_argument("clusters", help="unused")
    parser.add_argument("length", type=int, help="a chain has 300 times this many draws, after as many of warm-up")
    options = parser.parse_args(arguments)
    draw_count = 300 * options.length

    # XLA's YNN fusions leak gigabytes when chains run in parallel on the CPU.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_experimental_ynn_fusion_type="
    numpyro.set_host_device_count(CHAIN_COUNT)
    numpyro.enable_x64()

    table = pd.read_csv(options.input)
    inputs = np.column_stack([np.ones(len(table)), table.drop(columns=["task", "y"])])
    sampling_key, label_key = jax.random.split(jax.random.key(options.seed))

    mcmc = MCMC(
        NUTS(smtl_model), num_warmup=draw_count, num_samples=draw_count, num_chains=CHAIN_COUNT, progress_bar=False
    )
    mcmc.run(sampling_key, inputs, table["y"].to_numpy(), table["task"].to_numpy(), options.model == "smtl2")
    draws = mcmc.get_samples()
    labels = np.asarray(jax.random.categorical(label_key, draws["label_logits"]))

    columns = {
        "chain": np.repeat(np.arange(CHAIN_COUNT), draw_count),
        "divergent": np.asarray(mcmc.get_extra_fields()["diverging"], dtype=int),
        **{f"label_{task}": column for task, column in enumerate(labels.T)},
        "concentration": np.asarray(draws["concentration"]),
    }
    pd.DataFrame(columns).to_csv(options.output, index=False)


if __name__ == "__main__":
    main()
