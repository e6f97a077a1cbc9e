"""The URLs of the three downloaded data sets, and parsers for their original file formats."""

import io

import numpy as np
import pandas as pd

from taskzoo.datasets.downloads import Download

_GITHUB = "https://raw.githubusercontent.com"

LANDMINE = Download(
    f"{_GITHUB}/daizhongxiang/Federated_Bayesian_Optimization/30a4548606f2ae9bc62c6bf0eb4110177aa3876a"
    "/LandmineData.mat",
    "2163ab20a80e33a8b65593c48cf283c540599dcb291105e63fa4af2ce24c2bea",
)
SCHOOL = Download(
    f"{_GITHUB}/SheffieldML/GPmat/4b5914a38ecbad9fb7a13a3392970bfc28c9d911/datasets/data/ILEA567.DAT",
    "ceb04bd41d5c15b2040213b10da19abcbdcbc6137a9a02d5cb4cd0c561ca04b8",
)
PARKINSONS = Download(
    f"{_GITHUB}/behnazrzf/Parkinson-s_Telemonitoring/f603774b38bfc967f20b4752bec4b6f872917d98"
    "/data/parkinsons_updrs.data",
    "f2c7d5025dec4e92e7feae367a5f7ccf58789a10ac6b54bdf15976c599f9dd39",
)

RADAR_INPUTS = tuple(f"x{j}" for j in range(1, 10))

VOICE_MEASURES = (
    *("jitter_pct", "jitter_abs", "jitter_rap", "jitter_ppq5", "jitter_ddp"),
    *("shimmer", "shimmer_db", "shimmer_apq3", "shimmer_apq5", "shimmer_apq11", "shimmer_dda"),
    *("nhr", "hnr", "rpde", "dfa", "ppe"),
)

_SCHOOL_COLUMN_WIDTHS = {
    "year": 1,
    "task": 3,
    "exam_score": 2,
    "school_pct_free_meals": 2,
    "school_pct_vr1": 2,
    "female": 1,
    "vr_band": 1,
    "ethnic_group": 2,
    "school_gender": 1,
    "school_denomination": 1,
}
_ETHNIC_GROUPS = (
    *("ESWI", "African", "Arab", "Bangladeshi", "Caribbean", "Greek"),
    *("Indian", "Pakistani", "SE_Asian", "Turkish", "Other"),
)
# The first level of each column is its reference.
SCHOOL_CODES: dict[str, dict[int, object]] = {
    "year": {1: 1985, 2: 1986, 3: 1987},
    "vr_band": {2: "VR1", 3: "VR2", 1: "VR3", 0: "unknown"},
    "ethnic_group": dict(enumerate(_ETHNIC_GROUPS, start=1)),
    "school_gender": {1: "mixed", 2: "boys", 3: "girls"},
    "school_denomination": {1: "maintained", 2: "church_of_england", 3: "roman_catholic"},
}


def read_landmine() -> pd.DataFrame:
    """Return the landmine table, with one task per minefield."""
    from scipy.io import loadmat

    variables = loadmat(io.BytesIO(LANDMINE.read()))
    inputs_by_task = list(variables["feature"][0])
    labels_by_task = list(variables["label"][0])
    row_counts = [len(inputs) for inputs in inputs_by_task]
    table = pd.DataFrame(np.vstack(inputs_by_task), columns=RADAR_INPUTS)
    table.insert(0, "task", np.arange(1, len(row_counts) + 1).repeat(row_counts))
    return table.assign(mine=np.vstack(labels_by_task)[:, 0].astype(np.int64))


def read_school() -> pd.DataFrame:
    """Return the school table, with one task per school and the codes of `SCHOOL_CODES` replaced by labels."""
    table = pd.read_fwf(
        io.BytesIO(SCHOOL.read()), widths=list(_SCHOOL_COLUMN_WIDTHS.values()), names=list(_SCHOOL_COLUMN_WIDTHS)
    )
    table = table.assign(**{name: table[name].map(codes) for name, codes in SCHOOL_CODES.items()})
    pupil_columns = ["year", "female", "vr_band", "ethnic_group"]
    school_columns = [name for name in table if name.startswith("school_")]
    return table[["task", *pupil_columns, *school_columns, "exam_score"]]


def read_parkinsons() -> pd.DataFrame:
    """Return the Parkinson's telemonitoring table, with one task per patient."""
    names = ["task", "age", "female", "test_time", "motor_updrs", "total_updrs", *VOICE_MEASURES]
    return pd.read_csv(io.BytesIO(PARKINSONS.read()), header=0, names=names)
