# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "bambi==0.21.0",
#     "numba==0.68.1",
#     "nutpie==0.16.11",
#     "pandas==3.1.2",
#     "pymc==6.5.2",
# ]
# ///
"""Bambi's default model of per-task coefficients, which are uncorrelated, sampled by nutpie.

The input and output tables are those of pymc_nutpie.py.
"""

import argparse

import bambi
import numpy as np
import pandas as pd

CHAIN_COUNT = 4
CORE_COUNT = 2


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("seed", type=int)
    parser.add_argument("likelihood", choices=["gaussian", "bernoulli"])
    parser.add_argument("clusters", help="unused")
    parser.add_argument("length", type=int, help="a chain has 1,000 times this many draws")
    options = parser.parse_args(arguments)

    table = pd.read_csv(options.input)
    draw_count = 1000 * options.length
    inputs = list(table.columns[2:])
    terms = " + ".join(inputs)
    model = bambi.Model(f"y ~ {terms} + ({terms} | task)", table, family=options.likelihood, categorical="task")
    trace = model.fit(
        draw_count,
        chains=CHAIN_COUNT,
        cores=CORE_COUNT,
        inference_method="nutpie",
        random_seed=options.seed,
        progressbar=False,
    )

    columns = {
        "chain": np.repeat(np.arange(CHAIN_COUNT), draw_count),
        "divergent": trace["sample_stats"]["diverging"].to_numpy().ravel(),
    }
    for index, (fixed_term, random_term) in enumerate(zip(["Intercept", *inputs], ["1", *inputs], strict=True)):
        for prefix, variable in {"mean": fixed_term, "sd": f"{random_term}|task_sigma"}.items():
            columns[f"{prefix}_{index}"] = trace["posterior"][variable].to_numpy().ravel()
    pd.DataFrame(columns).to_csv(options.output, index=False)


if __name__ == "__main__":
    main()
