"""A simulation study after Bakker and Heskes (2003): 250 tasks in two clusters, with 10 training rows each.

The sizes are the paper's; the other settings are specific to this script. Ten inputs feed two shared linear or tanh
units. Cluster means are N(0, 1) in each coefficient, the random effects have sd 0.3, and the noise has sd 1.5. A task
feature gates the clusters. Each replicate redraws all of these, with 300 test rows per task.
"""

import argparse

import numpy as np
import pandas as pd
from common import format_mean_and_error, parse_options

import taskzoo as tz

TASK_COUNT = 250
TRAIN_ROWS_PER_TASK = 10
ROWS_PER_TASK = TRAIN_ROWS_PER_TASK + 300
ACTIVATIONS = ["linear", "tanh"]
SITE_VALUES = {"level": np.zeros(3), "sd": np.full(3, 0.3), "noise": 1.5, "gate": [[0.0, 0.0], [0.0, 2.0]]}
#: The keywords of `tz.zoo.bakker_heskes` for each fitted model.
MODEL_KEYWORDS = {"1 cluster": {}, "2 clusters": {"clusters": 2}, "gated": {"clusters": 2, "gated": True}}


def run_replicate(activation, seed):
    """Return each model's explained test variance in percent, on data simulated with `activation` and `seed`."""
    true_model = tz.zoo.bakker_heskes(2, gated=True, activation=activation, tied=True, covariance="diagonal")
    data = tz.simulate(
        true_model, tasks=TASK_COUNT, rows=ROWS_PER_TASK, inputs=10, task_features=1, given=SITE_VALUES, seed=seed
    ).data
    is_train = np.arange(data.n_rows) % ROWS_PER_TASK < TRAIN_ROWS_PER_TASK
    test = data.take(~is_train)
    scores = {}
    for name, keywords in MODEL_KEYWORDS.items():
        model = tz.zoo.bakker_heskes(activation=activation, **keywords)
        fit = tz.fit(model, data.take(is_train), tz.EmpiricalBayes(draws=200), seed=seed)
        errors = fit.predict(test, of="mean")["mean"].to_numpy() - test.y
        scores[name] = 100 * (1 - (errors**2).mean() / test.y.var())
    return scores


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=5)
    with parse_options(parser, arguments, replicates=1) as options:
        for activation in ACTIVATIONS:
            scores = pd.DataFrame([run_replicate(activation, seed) for seed in range(options.replicates)])
            gains = scores.sub(scores["1 cluster"], axis=0)
            summary = {
                "explained variance, %": scores.agg(format_mean_and_error, digits=2),
                "gain": gains.agg(format_mean_and_error, digits=2),
                "wins": (gains > 0).sum(),
            }
            print(f"{activation} units", pd.DataFrame(summary), sep="\n", flush=True)


if __name__ == "__main__":
    main()
