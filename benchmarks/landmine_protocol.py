"""The fields, splits and models of the landmine study of Xue, Liao, Carin and Krishnapuram (2007)."""

import numpy as np
import pandas as pd

import taskzoo as tz

INPUTS = [f"x{index}" for index in range(1, 10)]
#: The 19 fields that the paper fits: ten with foliage, then nine of desert.
FITTED_FIELDS = [*range(1, 11), *range(16, 25)]
#: The ten fields to which the paper adapts that fit.
ADAPTED_FIELDS = [*range(11, 16), *range(25, 30)]
MODELS = {
    "single-task": tz.Model(tz.priors.Independent(10**0.5), standardize=False),
    "pooling": tz.Model(tz.priors.Pooled(10**0.5), standardize=False),
    "SMTL-1": tz.zoo.smtl1(),
    "SMTL-2": tz.zoo.smtl2(),
    "DirichletProcess()": tz.Model(tz.priors.DirichletProcess()),
}


def build_landmine_data(frame):
    """Return the `TaskData` for `frame`, which holds rows of the landmine table."""
    return tz.TaskData.from_frame(frame, task="task", target="mine", inputs=INPUTS)


def split_fields(frame, fields, row_count, seed):
    """Return the training rows and test rows of `fields` in `frame`, for the split numbered `seed`.

    Each field has `row_count` training rows, which are resampled until both classes occur.
    """
    rng = np.random.default_rng([seed, row_count])
    frame = frame[frame["task"].isin(fields)]
    samples = []
    for _, field_rows in frame.groupby("task"):
        sample = field_rows.sample(row_count, random_state=rng)
        while sample["mine"].nunique() < 2:
            sample = field_rows.sample(row_count, random_state=rng)
        samples.append(sample)
    train = pd.concat(samples)
    return train, frame.drop(train.index)
