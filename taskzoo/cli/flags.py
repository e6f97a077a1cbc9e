"""Rendering of the library's messages with command-line flags in place of Python parameters."""

from dataclasses import replace

from taskzoo.datasets.messages import Message, render_message
from taskzoo.inference.findings import Diagnosis

#: The command line's spelling of each key that the library passes to `mention_parameter`.
_FLAGS = {
    "draws": "--draws",
    "drop_missing": "--drop-missing",
    "folds": "--folds",
    "method=NUTS": "--method nuts",
    "new_tasks": "--new-tasks",
    "noise=per_task": "--likelihood gaussian-per-task",
    "on": "--on",
    "prior=SharedMean": "the prior shared-mean in taskzoo compare",
    "task_features": "--task-features",
    "time": "--time",
}


def render_exception(exception: Exception | str, *, rows_are_lines: bool) -> str:
    """Return the message of the error or warning `exception`, with flags in place of parameters.

    `rows_are_lines` says whether row labels are the line numbers of a CSV file.
    """
    # `str(exception)` would drop the parameters. Other exceptions need it, because their `args` are not a message.
    message = exception.args[0] if isinstance(exception, Exception) and exception.args else exception
    if not isinstance(message, Message):
        return str(exception)
    return render_message(message, _FLAGS | {"row": "line" if rows_are_lines else "row"})


def render_diagnosis(diagnosis: Diagnosis) -> Diagnosis:
    """Return a copy of `diagnosis` whose findings have flags in place of parameters."""
    findings = tuple(
        replace(finding, message=render_message(finding.message, _FLAGS), remedy=render_message(finding.remedy, _FLAGS))
        for finding in diagnosis.findings
    )
    return replace(diagnosis, findings=findings)
