"""The time of a fit and of each call that follows it. Each is the first in its process, so it includes compilation."""

import argparse
import io
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
import workloads
from common import parse_options
from scale import simulate_clusters

import taskzoo as tz
from taskzoo import priors


class Case(NamedTuple):
    load_table: Callable[[], pd.DataFrame]
    prior: priors.Prior
    method: tz.NUTS | tz.SVI


CASES = {
    "radon": Case(partial(workloads.load_default_table, "radon"), priors.Clusters(2), tz.NUTS()),
    "school": Case(workloads.load_school_table, priors.SharedMean(), tz.NUTS()),
    "landmine": Case(partial(workloads.load_default_table, "landmine"), priors.SharedMean(), tz.NUTS()),
    "many": Case(lambda: simulate_clusters(20_000, 20, is_binary=False).table, priors.Clusters(4), tz.SVI()),
}


def time_call(name, function):
    """Return `function()` and print its time under `name`. Return None if it raises `MemoryError`."""
    start_time = time.perf_counter()
    try:
        result = function()
    except MemoryError:
        print(f"{name}: rejected with MemoryError")
        return None
    print(f"{name}: {time.perf_counter() - start_time:.2f} s", flush=True)
    return result


def render_plot(plot, fit):
    """Call `plot(fit)` and render the figure to memory."""
    plot(fit)
    plt.savefig(io.BytesIO())
    plt.close("all")


def time_case(case, *, dry_run):
    """Print the time of each call for `case`. With `dry_run`, skip the import and the rendering of plots."""
    table = case.load_table()
    new_rows = table[table["task"] < 10].assign(task=lambda rows: -1 - rows["task"])
    if not dry_run:
        time_call("import", lambda: subprocess.run([sys.executable, "-c", "import taskzoo"], check=True))
    inputs = table.columns[2:]
    data = time_call("TaskData", lambda: tz.TaskData.from_frame(table, task="task", target="y", inputs=inputs))
    fit = time_call("fit", lambda: tz.fit(tz.Model(case.prior), data, case.method))
    for name in ("partition", "membership", "summary", "diagnose", "rank", "coclustering", "predict", "to_arviz"):
        time_call(name, getattr(fit, name))
    for unit in ("row", "task"):
        time_call(f"loo by {unit}", partial(fit.loo, unit))
    time_call("adapt, ten tasks", partial(fit.adapt, new_rows))

    plots = [tz.plots.coefficients, tz.plots.shrinkage, tz.plots.curves]
    if isinstance(case.prior, priors.Clusters):
        plots += [tz.plots.clusters, tz.plots.coclustering]
    if not dry_run:
        for plot in plots:
            time_call(f"plots.{plot.__name__}", partial(render_plot, plot, fit))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit.nc")
        time_call("save", partial(fit.save, path))
        time_call("load", partial(tz.load, path))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES)
    with parse_options(parser, arguments, required=["case"], case="radon") as options:
        warnings.simplefilter("ignore")
        time_case(CASES[options.case], dry_run=options.dry_run)


if __name__ == "__main__":
    main()
