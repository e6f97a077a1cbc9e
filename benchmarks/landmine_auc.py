"""The landmine protocol of Xue, Liao, Carin and Krishnapuram (2007): test AUC by training rows per field.

AUC is averaged over fields, then over splits. "AMTL" adapts the SMTL-2 fit of all rows of the 19 fields to the 10
other fields. --models also accepts hidden layers and stacking, which are reported as paired differences from
`DirichletProcess()`. Runs resume from benchmarks/results/.
"""

import argparse
import warnings

import pandas as pd
from common import ResultStore, format_mean_and_error, parse_options
from landmine_protocol import ADAPTED_FIELDS, FITTED_FIELDS, MODELS, build_landmine_data, split_fields

import taskzoo as tz

SHORT_NUTS = tz.NUTS(chains=2, draws=250, warmup=150, sweeps=2, max_thin=1)
AMTL_PARENT_NUTS = tz.NUTS(chains=2, draws=500, max_thin=1)
BASELINE = "DirichletProcess()"
EXTENSIONS = {
    "tanh layer": tz.Model(tz.priors.DirichletProcess(), hidden=tz.HiddenLayer(3)),
    "linear layer": tz.Model(tz.priors.DirichletProcess(), hidden=tz.HiddenLayer(2, "linear")),
    "SharedMean": tz.Model(tz.priors.SharedMean(covariance="diagonal")),
}


def compute_auc(test, probabilities):
    """Return the AUC of `probabilities` within each field of `test`, by the Mann-Whitney U statistic, averaged."""
    table = test[["task", "mine"]].assign(rank=probabilities.groupby(test["task"]).rank())
    positive_counts = table.groupby("task")["mine"].sum()
    negative_counts = table.groupby("task").size() - positive_counts
    rank_sums = table[table["mine"] == 1].groupby("task")["rank"].sum()
    u = rank_sums - positive_counts * (positive_counts + 1) / 2
    return (u / (positive_counts * negative_counts)).mean()


def predict_probabilities(fit, test):
    """Return the posterior mean probability of a mine under `fit` for each row of `test`."""
    draws = fit.sample_predictions(test, of="mean")
    return pd.Series(draws.mean(["chain", "draw"]).to_numpy(), test.index)


def score_split(frame, row_count, split, names, amtl_parent):
    """Return the test AUC by model, for the models `names` on split number `split` of `frame`.

    Each field has `row_count` training rows. "AMTL" adapts the fit `amtl_parent`.
    """
    train, test = split_fields(frame, FITTED_FIELDS, row_count, split)
    models = MODELS | EXTENSIONS
    stacked_names = [BASELINE, "SharedMean"] if "stacking" in names else []
    fitted_names = sorted(models.keys() & {*names, *stacked_names})
    fits = {name: tz.fit(models[name], build_landmine_data(train), SHORT_NUTS, seed=split) for name in fitted_names}
    probabilities = {name: predict_probabilities(fit, test) for name, fit in fits.items()}
    if stacked_names:
        weights = tz.compare({name: fits[name] for name in stacked_names})["weight"]
        probabilities["stacking"] = sum(weight * probabilities[name] for name, weight in weights.items())
    scores = {name: compute_auc(test, values) for name, values in probabilities.items()}
    if "AMTL" in names:
        train, test = split_fields(frame, ADAPTED_FIELDS, row_count, split)
        adapted_fit = amtl_parent.adapt(train, seed=split)
        scores["AMTL"] = compute_auc(test, predict_probabilities(adapted_fit, test))
        unpooled_fit = tz.fit(MODELS["single-task"], build_landmine_data(train), SHORT_NUTS, seed=split)
        scores["AMTL's fields alone"] = compute_auc(test, predict_probabilities(unpooled_fit, test))
    return scores


def print_report(results):
    """Print the mean AUC in `results` by model and training rows, and the extensions' gains over `BASELINE`."""
    print(results.pivot_table("auc", index="model", columns="rows", aggfunc=format_mean_and_error).to_string())
    auc_by_split = results.pivot_table("auc", index=["rows", "split"], columns="model")
    extensions = [name for name in auc_by_split if name in [*EXTENSIONS, "stacking"]]
    if BASELINE in auc_by_split and extensions:
        gains = auc_by_split[extensions].sub(auc_by_split[BASELINE], axis=0)
        print(f"\nPaired gain over {BASELINE}:")
        print(gains.groupby("rows").agg(lambda values: format_mean_and_error(values.dropna(), 4)).T.to_string())


def main(arguments=None):
    all_names = [*MODELS, *EXTENSIONS, "AMTL", "stacking"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=30)
    parser.add_argument("--first", type=int, default=0, help="the first split; select models on splits from 1000")
    parser.add_argument("--rows", type=int, nargs="+", default=[20, 40, 100, 300])
    parser.add_argument("--models", nargs="+", default=[*MODELS, "AMTL"], choices=all_names)
    with parse_options(parser, arguments, splits=1, rows=[20], models=all_names) as options:
        # The short chains fail the convergence checks, but suffice for an average over splits.
        warnings.simplefilter("ignore", UserWarning)
        frame = tz.datasets.load_frame("landmine")
        store = ResultStore(options.results_directory, "landmine_auc")
        amtl_parent = None
        if "AMTL" in options.models:
            parent_data = build_landmine_data(frame[frame["task"].isin(FITTED_FIELDS)])
            amtl_parent = tz.fit(MODELS["SMTL-2"], parent_data, AMTL_PARENT_NUTS)

        splits = range(options.first, options.first + options.splits)
        for row_count in options.rows:
            for split in splits:
                key = {"rows": row_count, "split": split}
                missing_names = {name for name in options.models if not store.has_record(**key, model=name)}
                scores = score_split(frame, row_count, split, missing_names, amtl_parent)
                records = [key | {"model": name, "auc": auc} for name, auc in scores.items()]
                store.append(*(record for record in records if not store.has_record(**key, model=record["model"])))
        results = store.read_frame()
        print_report(results[results["split"].isin(splits) & results["rows"].isin(options.rows)])


if __name__ == "__main__":
    main()
