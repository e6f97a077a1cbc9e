"""Command-line parsing, result storage and the lists of data sets that the benchmark scripts share.

Every script does nothing on import, has `main(arguments=None)`, and accepts `--dry-run`, which
tests/test_benchmarks.py passes to each of them. See `parse_options`.
"""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

import taskzoo as tz

BENCHMARK_DIRECTORY = Path(__file__).parent
RESULTS_DIRECTORY = BENCHMARK_DIRECTORY / "results"
#: Every data set that has a target, with its likelihood. None selects the default likelihood.
DATA_SET_LIKELIHOODS = {
    "baseball_1970": tz.likelihoods.Binomial("at_bats"),
    "sleepstudy": None,
    "radon": None,
    "parkinsons": None,
    "cheese": None,
    "printer_cmyk_lab": None,
    "school": None,
    "contraception": None,
    "verbal_aggression": None,
    "landmine": None,
}


@contextmanager
def parse_options(parser, arguments, *, required=(), **dry_run_defaults):
    """Add `--dry-run` to `parser`, and yield the options parsed from `arguments`, with `results_directory`.

    In a dry run, `dry_run_defaults` replace the parser's defaults, `results_directory` is temporary, and inference
    is replaced as in dry_run.py. `required` names the positional arguments with `nargs="?"` that only a dry run may
    omit.
    """
    parser.add_argument("--dry-run", action="store_true", help="run without inference; the numbers are meaningless")
    parser.set_defaults(results_directory=RESULTS_DIRECTORY)
    options = parser.parse_args(arguments)
    if not options.dry_run:
        if missing := [name for name in required if getattr(options, name) is None]:
            parser.error(f"the following arguments are required: {', '.join(missing)}")
        yield options
        return

    # At module level, this import would add to the measured time of taskzoo_fit.py.
    from dry_run import disable_inference

    with tempfile.TemporaryDirectory() as directory, disable_inference():
        parser.set_defaults(results_directory=Path(directory), **dry_run_defaults)
        yield parser.parse_args(arguments)


def format_mean_and_error(values, digits=3):
    """Return "mean ± standard error" of `values`, with `digits` decimal places."""
    values = np.asarray(values)
    standard_error = values.std(ddof=1) / np.sqrt(len(values))
    return f"{values.mean():.{digits}f} ± {standard_error:.{digits}f}"


class ResultStore:
    """An append-only JSON Lines file of results, so that a run can resume and processes can share the work."""

    def __init__(self, directory, name):
        directory.mkdir(exist_ok=True)
        self.path = directory / f"{name}.jsonl"
        self.path.touch()

    def read_records(self):
        """Return all records as dictionaries, oldest first."""
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def read_frame(self):
        """Return all records as a data frame, oldest first."""
        return pd.DataFrame(self.read_records())

    def find_record(self, **key):
        """Return the latest record that contains all items of `key`, or None."""
        return next((record for record in reversed(self.read_records()) if key.items() <= record.items()), None)

    def has_record(self, **key):
        """Return whether a record contains all items of `key`."""
        return self.find_record(**key) is not None

    def append(self, *records):
        """Append `records` in a single write. Their values may be NumPy scalars."""
        lines = [json.dumps(record, default=lambda value: value.item()) + "\n" for record in records]
        with self.path.open("a") as file:
            file.write("".join(lines))
