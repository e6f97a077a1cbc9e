"""The summaries of a fit as long-format tables, and CSV output."""

import csv
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from taskzoo.cli.flags import render_diagnosis
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.posterior.summaries import summarize_columns
from taskzoo.inference.storage.netcdf import write_atomically

TABLE_FILENAMES = tuple(
    f"{name}.csv" for name in ("diagnosis", "summary", "coefficients", "partition", "clusters", "gates", "loadings")
)


def build_tables(fit: Fit) -> dict[str, pd.DataFrame]:
    """Return the tables that apply to `fit`, keyed by their entry in `TABLE_FILENAMES`."""
    posterior = fit.posterior
    diagnosis = render_diagnosis(fit.diagnose())
    index = pd.MultiIndex.from_product([fit.data.tasks, posterior["input"].to_index()], names=["task", "input"])
    verdict_row = {"kind": "verdict", "name": "ok" if diagnosis.ok else "failed", "message": diagnosis.verdict}
    tables = {
        "diagnosis": pd.DataFrame([verdict_row | {"remedy": ""}, *map(asdict, diagnosis.findings)]).set_index("kind"),
        "summary": fit.summary().rename_axis("parameter"),
        "coefficients": summarize_columns(posterior["coef"].to_numpy().reshape(-1, len(index)), 0.9, index),
    }
    if "assignment" in posterior:
        tables |= {"partition": fit.partition(confidence=True).rename_axis("task"), "clusters": fit.clusters()}
    if "gate" in posterior and posterior.sizes["cluster"] > 1:
        tables["gates"] = fit.gates()
    if "loadings" in posterior:
        tables["loadings"] = fit.loadings().stack().rename("loading").to_frame()
    return {f"{name}.csv": table.reset_index() for name, table in tables.items()}


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` atomically, without its index and with spreadsheet formulas escaped."""
    text_columns = table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"])
    escaped = table.assign(
        **{str(name): column.astype(object).map(_escape_formula) for name, column in text_columns.items()}
    )
    write_atomically(path, escaped.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode())


def _escape_formula(value: Any) -> Any:
    """Return `value`, prefixed with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) else value
