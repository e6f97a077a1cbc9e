"""Low-rank, evolving and sparse priors on real data, compared with simpler priors and scikit-learn.

The prior under study gets a default fit, and the baselines get short chains. DIRECTORY holds these files, which are
not distributed with taskzoo:

  computer_survey.csv   task, profile, holdout (0 or 1), then the 13 attributes; and rating
  nes_vote.csv          task (the year), female, black, education, income, voted_republican
  enron_labels.csv.gz   task, document, label (0 or 1)
  enron_words.csv.gz    document, train (0 or 1), and one column for each word
"""

import argparse
import itertools
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import format_mean_and_error, parse_options
from scipy import sparse
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold

import taskzoo as tz
from taskzoo import priors

SHORT_NUTS = tz.NUTS(chains=2, draws=150, warmup=150, max_depth=6, max_thin=1)
BASELINES = {"Independent": priors.Independent(), "Pooled": priors.Pooled(), "SharedMean": priors.SharedMean()}
#: The scales of the pooled columns and of the per-task columns in each design matrix for scikit-learn.
DESIGNS = {"by task": (0, 1), "pooled": (1, 0), "both": (1, 1), "mostly pooled": (1, 0.3)}
INVERSE_PENALTIES = np.logspace(-3, 1, 5)
ELECTION_INPUTS = ["female", "black", "education", "income"]
ENRON_WORD_COUNT = 200
ENRON_TRAIN_ROWS_PER_LABEL = 60
ENRON_MIN_POSITIVE_ROWS = 50


def fit_prior(name, prior, data, likelihood=None):
    """Return the fit of `prior` and `likelihood` to `data`, and print its diagnosis unless `name` is a baseline."""
    model = tz.Model(prior, likelihood)
    if name in BASELINES:
        return tz.fit(model, data, SHORT_NUTS)
    start_time = time.perf_counter()
    fit = tz.fit(model, data)
    print(f"{name}: {fit.diagnose().verdict} {time.perf_counter() - start_time:.0f} s", flush=True)
    return fit


def build_design_matrix(x, task_index, pooled_scale, per_task_scale):
    """Return the sparse matrix of `pooled_scale * x`, then `per_task_scale * x` masked to each task in `task_index`.

    Blocks with a scale of zero are omitted.
    """
    blocks = [sparse.csr_array(x) * pooled_scale] if pooled_scale else []
    if per_task_scale:
        masks = (task_index == task for task in range(task_index.max() + 1))
        blocks += [sparse.csr_array(x * mask[:, None]) * per_task_scale for mask in masks]
    matrix = sparse.csr_matrix(sparse.hstack(blocks))
    # liblinear accepts only 32-bit indices.
    matrix.indices = matrix.indices.astype(np.int32)
    matrix.indptr = matrix.indptr.astype(np.int32)
    return matrix


def build_searches(is_binary):
    """Return the cross-validated ridge and lasso searches, which are logistic regressions if `is_binary`."""
    folds = KFold(4, shuffle=True, random_state=0)
    if is_binary:
        return {
            name: GridSearchCV(
                LogisticRegression(l1_ratio=l1_ratio, solver="liblinear", tol=1e-3),
                {"C": INVERSE_PENALTIES},
                scoring="neg_log_loss",
                cv=folds,
            )
            for name, l1_ratio in {"ridge": 0, "lasso": 1}.items()
        }
    return {
        "ridge": GridSearchCV(Ridge(), {"alpha": 1 / INVERSE_PENALTIES}, scoring="r2", cv=folds),
        "lasso": GridSearchCV(Lasso(tol=1e-3), {"alpha": 1e-3 / INVERSE_PENALTIES**0.5}, scoring="r2", cv=folds),
    }


def predict_with_sklearn(train, test, target, inputs, designs):
    """Return predictions of `target` from `inputs` in `test`, by each of `designs` and penalties, fitted to `train`."""
    rows = pd.concat([train, test])
    is_binary = train[target].nunique() == 2
    standardized = (rows[inputs] - train[inputs].mean()) / train[inputs].std().replace(0, 1)
    x = standardized.assign(intercept=3.0).to_numpy()
    task_index, _ = pd.factorize(rows["task"])
    predictions = {}
    for design, (pooled_scale, per_task_scale) in designs.items():
        matrix = build_design_matrix(x, task_index, pooled_scale, per_task_scale)
        test_matrix = matrix[len(train) :]
        for penalty, search in build_searches(is_binary).items():
            search.fit(matrix[: len(train)], train[target])
            prediction = search.predict_proba(test_matrix)[:, 1] if is_binary else search.predict(test_matrix)
            predictions[f"sklearn {penalty}, {design}"] = prediction
    return predictions


def compute_log_score(y, probabilities):
    """Return the mean log probability of the binary targets `y`, given the `probabilities` of a 1."""
    observed_probabilities = np.where(y == 1, probabilities, 1 - probabilities)
    return np.log(observed_probabilities.clip(1e-12)).mean()


def print_scores(title, scores, reference, digits):
    """Print `title`, each model's mean score and its paired difference from `reference`, to `digits` decimal places.

    `scores` has a row for each independent unit, and a column for each model.
    """
    table = {
        name: {
            "mean": round(column.mean(), digits),
            "difference": format_mean_and_error(column - scores[reference], digits),
        }
        for name, column in scores.items()
    }
    print(f"\n{title}", pd.DataFrame(table).T.to_string(), sep="\n", flush=True)


def run_computer_survey(read_table, designs):
    """Print the squared error on the held-out profiles of `read_table(filename)`, with scikit-learn's `designs`."""
    frame = read_table("computer_survey.csv")
    inputs = list(frame.columns[3:16])
    train = frame.query("holdout == 0")
    test = frame.query("holdout == 1")
    data = tz.TaskData.from_frame(train, task="task", target="rating", inputs=inputs)
    candidates = {"Subspace(2)": priors.Subspace(2)} | BASELINES
    predictions = {name: fit_prior(name, prior, data).predict(test)["mean"] for name, prior in candidates.items()}
    predictions |= predict_with_sklearn(train, test, "rating", inputs, designs)
    squared_errors = pd.DataFrame(predictions, test.index).sub(test["rating"], axis=0) ** 2
    scores = squared_errors.groupby(test["task"]).mean()
    print_scores("Computer survey: squared error by person", scores, "Subspace(2)", digits=3)


def run_elections(read_table):
    """Print the log score of each election in `read_table(filename)`, forecast from the earlier elections.

    Voters are aggregated to binomial counts for each combination of the inputs. Future elections have zero trials, so
    that all years share one compiled program.
    """
    frame = read_table("nes_vote.csv")
    target = "voted_republican"
    counts = frame.groupby(["task", *ELECTION_INPUTS])[target].agg(votes="sum", voters="size")
    counts = counts.reindex(pd.MultiIndex.from_product(counts.index.levels), fill_value=0).reset_index()
    years = np.unique(frame["task"])
    scores = {}
    for previous_year, year in itertools.pairwise(years[1:]):
        past_counts = counts.assign(**counts[["votes", "voters"]].mul(counts["task"] < year, axis=0))
        data = tz.TaskData.from_frame(past_counts, task="task", target="votes", inputs=ELECTION_INPUTS)
        train = frame[frame["task"] < year]
        test = frame[frame["task"] == year].assign(voters=1)
        predictions = {}
        for name, prior in ({"Evolving": priors.Evolving()} | BASELINES).items():
            fit = fit_prior(name, prior, data, tz.likelihoods.Binomial("voters"))
            # `Independent` learns nothing about a task without rows, so it predicts with the previous election.
            rows = test.assign(task=previous_year) if name == "Independent" else test
            predictions[name] = fit.predict(rows, of="mean")["mean"]
        for design, rows in {"pooled": train, "last": train[train["task"] == previous_year]}.items():
            predictions |= predict_with_sklearn(rows, test, target, ELECTION_INPUTS, {design: DESIGNS["pooled"]})
        scores[year] = {name: compute_log_score(test[target], values) for name, values in predictions.items()}
    print_scores("Elections: log probability per voter, by election", pd.DataFrame(scores).T, "Evolving", digits=4)


def run_enron(read_table, designs):
    """Print the AUC and log score of the frequent labels in `read_table(filename)`, with scikit-learn's `designs`.

    Each label is a task with a separate random sample of training emails.
    """
    documents = read_table("enron_words.csv.gz").set_index("document")
    word_frequencies = documents.query("train == 1").drop(columns="train").mean()
    inputs = word_frequencies.nlargest(ENRON_WORD_COUNT).index.tolist()
    labels = read_table("enron_labels.csv.gz")
    is_frequent = labels.groupby("task")["label"].transform("sum") >= ENRON_MIN_POSITIVE_ROWS
    frame = labels[is_frequent].join(documents[["train", *inputs]], on="document")
    train = frame.query("train == 1").groupby("task").sample(ENRON_TRAIN_ROWS_PER_LABEL, random_state=0)
    test = frame.query("train == 0")
    data = tz.TaskData.from_frame(train, task="task", target="label", inputs=inputs)
    reference = "SparseLoadings(1)"
    candidates = {reference: priors.SparseLoadings(1)} | BASELINES
    candidates["SharedMean"] = priors.SharedMean(covariance="diagonal")
    predictions = {
        name: fit_prior(name, prior, data).predict(test, of="mean")["mean"] for name, prior in candidates.items()
    }
    predictions |= predict_with_sklearn(train, test, "label", inputs, designs)
    predictions_by_task = pd.DataFrame(predictions).groupby(test["task"])
    for metric, compute_score in {"AUC": roc_auc_score, "log probability": compute_log_score}.items():
        scores = {
            task: {name: compute_score(test["label"][table.index], table[name]) for name in table}
            for task, table in predictions_by_task
        }
        print_scores(f"Enron: {metric} by label", pd.DataFrame(scores).T, reference, digits=3)


def make_random_table(filename):
    """Return a small table of random numbers with the columns of `filename`, for a dry run."""
    rng = np.random.default_rng(0)

    def make_binary_table(row_count, columns):
        return pd.DataFrame(rng.integers(2, size=(row_count, len(columns))), columns=columns)

    match filename:
        case "computer_survey.csv":
            table = make_binary_table(60, ["task", "profile", "holdout", *(f"x{index}" for index in range(13))])
            return table.assign(rating=rng.normal(size=60))
        case "nes_vote.csv":
            return make_binary_table(120, [*ELECTION_INPUTS, "voted_republican"]).assign(task=np.arange(120) % 3)
        case "enron_labels.csv.gz":
            return make_binary_table(400, ["label"]).assign(task=np.arange(400) // 200, document=np.arange(400) % 200)
        case "enron_words.csv.gz":
            return make_binary_table(200, ["train", "a", "b", "c"]).assign(document=np.arange(200))
    raise ValueError(f"There is no table {filename!r}.")


def main(arguments=None):
    study_names = ["computer", "elections", "enron"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", metavar="DIRECTORY", help="a dry run without it uses random tables")
    parser.add_argument("--studies", nargs="+", choices=study_names, default=study_names)
    with parse_options(parser, arguments, required=["directory"]) as options:
        # The fits under study print their diagnoses, and the baselines' chains are short on purpose.
        for category in (UserWarning, FutureWarning, pd.errors.PerformanceWarning):
            warnings.simplefilter("ignore", category)

        def read_table(filename):
            if options.directory is None:
                return make_random_table(filename)
            return pd.read_csv(Path(options.directory, filename))

        # The searches are slow, so a dry run has only those of the election study.
        designs = {} if options.dry_run else DESIGNS
        if "computer" in options.studies:
            run_computer_survey(read_table, designs)
        if "elections" in options.studies:
            run_elections(read_table)
        if "enron" in options.studies:
            run_enron(read_table, designs)


if __name__ == "__main__":
    main()
