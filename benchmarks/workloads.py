"""The tables on which taskzoo and its peers are timed. Their columns are task (from 0), y, and the inputs."""

import numpy as np
import pandas as pd
from landmine_protocol import FITTED_FIELDS, INPUTS, split_fields

import taskzoo as tz


def _build_table(task, y, inputs, *, standardize=True):
    columns = pd.DataFrame(inputs).astype(float)
    # A binary target is not standardized.
    if y.nunique() > 2:
        columns["y"] = y
    if standardize:
        columns = (columns - columns.mean()) / columns.std(ddof=0)
    task_index, _ = pd.factorize(task, sort=True)
    return pd.DataFrame({"task": task_index, "y": y} | dict(columns))


def load_school_table():
    """Return School with eight inputs: sex, two verbal-reasoning bands, two years and three ethnic groups."""
    frame = tz.datasets.load_frame("school")
    ethnic_groups = frame["ethnic_group"].value_counts().index[1:4]
    levels_by_column = {"vr_band": ["VR2", "VR3"], "year": [1986, 1987], "ethnic_group": ethnic_groups}
    indicators = {
        f"{column}{index}": frame[column] == level
        for column, levels in levels_by_column.items()
        for index, level in enumerate(levels)
    }
    return _build_table(frame["task"], frame["exam_score"], {"female": frame["female"], **indicators})


def load_default_table(name):
    """Return the data set `name` with its default inputs. Shared inputs become per-task inputs."""
    data = tz.datasets.load(name)
    inputs = np.hstack([data.x[:, 1:], data.shared_x])
    return _build_table(data.task_index, pd.Series(data.y), pd.DataFrame(inputs).add_prefix("x"))


def load_landmine_split(seed):
    """Return the training rows of split `seed`: 19 fields of 100 rows, unstandardized as in the paper."""
    train, _ = split_fields(tz.datasets.load_frame("landmine"), FITTED_FIELDS, row_count=100, seed=seed)
    return _build_table(train["task"], train["mine"], train[INPUTS], standardize=False)


def simulate_gated_table():
    """Return 5,000 tasks of ten rows, in three clusters that one task feature gates."""
    site_values = {
        "centre_offset": [[-1.5, 0.0], [1.5, 0.0], [0.0, 1.5]],
        "gate": [[0, -1.0], [0, 1.0], [0, 0]],
        "sd": np.full((3, 2), 0.3),
        "noise": 1.0,
    }
    model = tz.Model(tz.priors.Gated(3, shift=False))
    data = tz.simulate(model, tasks=5000, rows=10, task_features=1, given=site_values).data
    inputs = {"x": data.x[:, 1], "feature": data.features[data.task_index, 0]}
    return _build_table(data.task_index, pd.Series(data.y), inputs)
