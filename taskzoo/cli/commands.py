"""The commands `fit`, `compare` and `predict`."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

import taskzoo as tz
from taskzoo.cli.arguments import build_method, build_models
from taskzoo.cli.files import read_table
from taskzoo.cli.flags import render_diagnosis
from taskzoo.cli.tables import TABLE_FILENAMES, build_tables, write_csv
from taskzoo.datasets.display import format_compact
from taskzoo.datasets.errors import suggest_name
from taskzoo.inference.storage.netcdf import write_atomically

_FIT_FILENAME = "fit.nc"
_REPORT_FILENAME = "report.html"
_COMPARISON_FILENAME = "comparison.csv"
#: The columns of `tz.compare` that are printed and reported. The CSV file has all of them.
SCORE_COLUMNS = ["elpd", "elpd_diff", "dse", "weight", "ok", "diag_elpd"]


def run_fit(options: Namespace) -> bool:
    """Fit `options.prior` and write the results. Return whether inference passed its diagnostics."""
    fits = _fit_and_write(options, {options.prior: options.out}, other_outputs=[])
    _write_report(options, fits, comparison=None)
    return fits[options.prior].diagnose().ok


def run_compare(options: Namespace) -> bool:
    """Fit and rank `options.priors` and write the results. Return whether every fit passed its diagnostics."""
    if len(set(options.priors)) < 2:
        raise ValueError("--priors needs two or more different priors.")
    output_directories = {name: options.out / name.replace(":", "-") for name in options.priors}
    comparison_path = options.out / _COMPARISON_FILENAME
    fits = _fit_and_write(options, output_directories, other_outputs=[comparison_path])
    comparison = tz.compare(fits, options.unit, folds=options.folds, seed=options.seed).rename_axis("prior")
    write_csv(comparison_path, comparison.reset_index())
    print(f"Predicting a {options.unit}; higher elpd is better:")
    print(comparison[SCORE_COLUMNS].to_string(float_format=format_compact))
    _write_report(options, fits, comparison[SCORE_COLUMNS])
    return bool(comparison["ok"].all())


def run_predict(options: Namespace) -> bool:
    """Write the predictions of `options.fit` for `options.data`. Return whether that fit passed its diagnostics."""
    if options.out.resolve() in (options.fit.resolve(), Path(options.data).resolve()):
        raise ValueError("--out names one of the input files. Choose another path.")
    if options.out.suffix.lower() != ".csv":
        raise ValueError("Predictions are written as CSV. Give --out a name that ends in .csv.")
    if options.fit.suffix.lower() in (".csv", ".parquet"):
        raise ValueError("The saved fit comes first, and then the rows: taskzoo predict FIT DATA.")
    _check_overwrite([options.out], options.overwrite)
    fit = tz.load(options.fit / _FIT_FILENAME if options.fit.is_dir() else options.fit)
    frame = _read_prediction_rows(options, fit)
    table = fit.predict(frame, of=options.of, prob=options.prob, new_tasks=options.new_tasks)
    table.insert(0, "task", frame[fit.data.task].array)
    write_csv(options.out, table.rename_axis("line" if frame.index.name == "line" else "row").reset_index())
    print(f"Wrote {len(table):,} predictions to {options.out}")
    diagnosis = render_diagnosis(fit.diagnose())
    if not diagnosis.ok:
        print(f"Warning: the fit failed its diagnostics. {diagnosis!r}", file=sys.stderr)
    return diagnosis.ok


def _fit_and_write(
    options: Namespace, output_directories: dict[str, Path], other_outputs: list[Path]
) -> dict[str, tz.Fit]:
    """Fit each prior in `output_directories`, write its files there, and return the fits by prior.

    Every output path, including `other_outputs`, and every model is validated before the first fit starts.
    """
    models = build_models(options, list(output_directories))
    method = build_method(options)
    filenames = (_FIT_FILENAME, *TABLE_FILENAMES)
    outputs = [directory / filename for directory in output_directories.values() for filename in filenames]
    outputs += other_outputs
    if Path(options.data).resolve() in map(Path.resolve, outputs):
        raise ValueError("The results would replace the data file. Choose another --out.")
    _check_overwrite([*outputs, options.out / _REPORT_FILENAME], options.overwrite)
    data = _read_task_data(options)
    print(data, flush=True)
    for model in models.values():
        model.standardized(data)
    fits: dict[str, tz.Fit] = {}
    for name, model in models.items():
        # The printed diagnosis includes the text of these warnings.
        with warnings.catch_warnings(action="ignore", category=tz.ConvergenceWarning):
            fits[name] = tz.fit(model, data, method, seed=options.seed)
        _print_fit(fits[name])
        _write_fit(fits[name], output_directories[name], include_rows=not options.without_rows)
    return fits


def _print_fit(fit: tz.Fit) -> None:
    print(f"Fit: {fit.title}")
    if fit.formula:
        print(f"In R, without the priors: {fit.formula}")
    print(render_diagnosis(fit.diagnose()), flush=True)


def _write_fit(fit: tz.Fit, output_directory: Path, *, include_rows: bool) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    fit.save(output_directory / _FIT_FILENAME, rows=include_rows)
    tables = build_tables(fit)
    for filename in TABLE_FILENAMES:
        if filename in tables:
            write_csv(output_directory / filename, tables[filename])
        else:
            # With --overwrite, the directory may hold this table from a fit of another prior.
            (output_directory / filename).unlink(missing_ok=True)


def _write_report(options: Namespace, fits: dict[str, tz.Fit], comparison: pd.DataFrame | None) -> None:
    # Deferred, because importing pyplot is slow.
    from taskzoo.cli.report import build_report

    unit = getattr(options, "unit", "")
    page = build_report(Path(options.data).name, fits, comparison, unit=unit, include_rows=not options.without_rows)
    path = options.out / _REPORT_FILENAME
    write_atomically(path, page.encode())
    print(f"Wrote the results to {options.out}; open {path}")


def _check_overwrite(paths: Iterable[Path], overwrite: bool) -> None:
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another --out, or pass --overwrite.")


def _is_data_set_name(source: str) -> bool:
    """Return whether `source` names a data set instead of a file. Raise `FileNotFoundError` if it names neither."""
    if Path(source).is_file():
        return False
    if source not in tz.datasets.names():
        raise FileNotFoundError(
            f"{source!r} is neither a file nor a data set. {suggest_name(source, tz.datasets.names())}"
        )
    return True


def _read_file(
    options: Namespace,
    task: str,
    columns: list[str],
    *,
    categorical: Collection[str],
    known_labels: Mapping[str, Iterable[Any]] | None = None,
) -> pd.DataFrame:
    table = read_table(
        Path(options.data),
        task,
        columns,
        categorical=categorical,
        known_labels=known_labels,
        decimal=options.decimal,
        encoding=options.encoding,
    )
    for note in table.notes:
        print(note, file=sys.stderr)
    return table.frame


def _read_prediction_rows(options: Namespace, fit: tz.Fit) -> pd.DataFrame:
    if _is_data_set_name(options.data):
        return tz.datasets.load(options.data).to_frame()
    data = fit.data
    inputs, shared, features = data.source_columns
    columns = [*inputs, *shared]
    if options.of == "target" or not fit.likelihood.is_conjugate:
        columns += fit.likelihood.columns
    if options.new_tasks:
        columns += [*features * fit.uses_task_features, *fit.model.prior.columns]
    known_labels = data.levels | {data.task: data.tasks}
    return _read_file(options, data.task, columns, categorical=data.levels, known_labels=known_labels)


def _read_task_data(options: Namespace) -> tz.TaskData:
    roles = {role: getattr(options, role) for role in ("inputs", "shared", "task_features")}
    is_data_set = _is_data_set_name(options.data)
    if is_data_set and not (options.task or options.target or options.categorical or any(roles.values())):
        return tz.datasets.load(options.data)
    task = options.task or ("task" if is_data_set else None)
    if not (task and options.target):
        raise ValueError("Name the columns: --task and --target, and any --inputs, --shared or --task-features.")
    model_columns = [name for name in (options.trials, options.exposure, options.time) if name]
    columns = [options.target, *(name for names in roles.values() for name in names), *model_columns]
    for name in set(options.categorical) - {task, *columns}:
        raise ValueError(f"--categorical names {name!r}, which has no role. {suggest_name(name, columns)}")
    if is_data_set:
        frame = tz.datasets.load_frame(options.data)
    else:
        frame = _read_file(options, task, columns, categorical=options.categorical)
    frame = frame.astype({name: "category" for name in options.categorical if name in frame and name != task})
    if options.drop_missing:
        # `from_frame` ignores `model_columns`. Masking the target makes it drop and count their incomplete rows too.
        is_incomplete = frame[[name for name in model_columns if name in frame]].isna().any(axis=1)
        if is_incomplete.any():
            frame = frame.assign(**{options.target: frame[options.target].mask(is_incomplete)})
    return tz.TaskData.from_frame(frame, task=task, target=options.target, drop_missing=options.drop_missing, **roles)
