"""Explained variance, 1 - test MSE / test variance, on School over ten fixed splits, by empirical Bayes.

SPLITS is a CSV file with one line for each row of School, and the 0/1 columns train_1 to train_10.
"""

import argparse

import numpy as np
import pandas as pd
from common import format_mean_and_error, parse_options

import taskzoo as tz

SPLIT_COUNT = 10
STUDENT_COLUMNS = ["female", "vr_band", "year", "ethnic_group"]
SCHOOL_COLUMNS = ["school_pct_free_meals", "school_pct_vr1", "school_gender", "school_denomination"]
#: Shared inputs that let the effect of the verbal-reasoning band depend on the student and the school.
INTERACTIONS = {
    f"{band} x {column}": (band, column)
    for band in ("VR2", "VR3")
    for column in ("female", "school_pct_vr1", "school_pct_free_meals")
}
MIXED_ROLES = {"inputs": STUDENT_COLUMNS[:3], "shared": STUDENT_COLUMNS[3:] + SCHOOL_COLUMNS}
INTERACTION_ROLES = MIXED_ROLES | {"shared": [*MIXED_ROLES["shared"], *INTERACTIONS]}
#: Each model, with the roles of its columns.
MODELS = {
    "single-task": (tz.Model(tz.priors.Independent()), {"inputs": STUDENT_COLUMNS}),
    "Bakker-Heskes": (tz.zoo.bakker_heskes(), {"inputs": STUDENT_COLUMNS + SCHOOL_COLUMNS}),
    "SharedMean": (tz.Model(tz.priors.SharedMean()), MIXED_ROLES),
    "SharedMean with interactions": (tz.Model(tz.priors.SharedMean()), INTERACTION_ROLES),
    "diagonal SharedMean with interactions": (tz.Model(tz.priors.SharedMean(covariance="diagonal")), INTERACTION_ROLES),
}
AVERAGED_MODELS = ["Bakker-Heskes", "SharedMean with interactions"]


def load_school():
    """Return the School table with the columns of `INTERACTIONS`."""
    frame = tz.datasets.load_frame("school").astype({"year": "category"})
    for name, (band, column) in INTERACTIONS.items():
        frame[name] = (frame["vr_band"] == band) * frame[column]
    return frame


def format_explained_variance(errors, test_variances):
    """Return "mean ± standard error %" of the explained variance, for `errors` and `test_variances` by split."""
    mean_squared_errors = np.array([(split_errors**2).mean() for split_errors in errors])
    return f"{format_mean_and_error(100 * (1 - mean_squared_errors / test_variances))} %"


def print_accuracy(frame, train_masks):
    """Print the explained variance of each model on `frame`, with one split for each of `train_masks`."""
    test_variances = [frame["exam_score"][~is_train].var(ddof=0) for is_train in train_masks]
    errors = {name: [] for name in MODELS}
    for name, (model, roles) in MODELS.items():
        data = tz.TaskData.from_frame(frame, task="task", target="exam_score", **roles)
        ok_count = 0
        for is_train in train_masks:
            fit = tz.fit(model, data.take(is_train), tz.EmpiricalBayes())
            test = data.take(~is_train)
            errors[name].append(fit.predict(test, of="mean")["mean"].to_numpy() - test.y)
            ok_count += fit.diagnose().ok
        explained_variance = format_explained_variance(errors[name], test_variances)
        print(f"{name}: {explained_variance}, {ok_count} of {len(train_masks)} fits ok", flush=True)
    averaged_errors = [(first + second) / 2 for first, second in zip(*map(errors.get, AVERAGED_MODELS), strict=True)]
    explained_variance = format_explained_variance(averaged_errors, test_variances)
    print(f"The average of {' and '.join(AVERAGED_MODELS)}: {explained_variance}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", nargs="?", metavar="SPLITS", help="a dry run without it uses two random splits")
    with parse_options(parser, arguments, required=["splits"]) as options:
        frame = load_school()
        if options.splits is None:
            train_masks = np.random.default_rng(0).random((2, len(frame))) < 0.75
        else:
            splits = pd.read_csv(options.splits)
            train_masks = [splits[f"train_{number}"].to_numpy() == 1 for number in range(1, SPLIT_COUNT + 1)]
        print_accuracy(frame, train_masks)

        roles = {"inputs": STUDENT_COLUMNS[:2], "shared": STUDENT_COLUMNS[2:]}
        data = tz.TaskData.from_frame(frame, task="task", target="exam_score", **roles)
        print("\nEvidence for clusters:", tz.fit(tz.Model(tz.priors.Clusters(3)), data), sep="\n")


if __name__ == "__main__":
    main()
