"""The `taskzoo` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from taskzoo.cli.arguments import build_parser
from taskzoo.cli.commands import run_compare, run_fit, run_predict
from taskzoo.cli.demo import run_demo
from taskzoo.cli.files import is_parquet
from taskzoo.cli.flags import render_exception

_EXIT_INVALID_REQUEST = 2
#: The results were written, but inference failed its diagnostics.
_EXIT_DIAGNOSTICS_FAILED = 3

_COMMANDS = {"fit": run_fit, "compare": run_compare, "predict": run_predict}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.command == "demo":
        run_demo(options.seed)
        return 0
    data_path = Path(options.data)
    rows_are_lines = data_path.is_file() and not is_parquet(data_path)

    def print_warning(message: Warning | str, *_: object, **__: object) -> None:
        print(f"Warning: {render_exception(message, rows_are_lines=rows_are_lines)}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning
            passed_diagnostics = _COMMANDS[options.command](options)
    except (ValueError, OSError, MemoryError) as error:
        print(f"taskzoo: {render_exception(error, rows_are_lines=rows_are_lines)}", file=sys.stderr)
        return _EXIT_INVALID_REQUEST
    return 0 if passed_diagnostics else _EXIT_DIAGNOSTICS_FAILED
