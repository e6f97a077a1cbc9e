"""A self-contained HTML page with the diagnoses, comparison, tables and plots of one or more fits."""

import base64
import io
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot

from taskzoo import plots
from taskzoo.cli.flags import render_diagnosis
from taskzoo.datasets.display import format_compact
from taskzoo.inference.fits.base import Fit
from taskzoo.models.priors import Evolving

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { border-bottom: 1px solid #ccc; margin-top: 2.5rem; } h1, p, li { overflow-wrap: anywhere; }
pre, .table { overflow-x: auto; } pre { background: #f5f5f5; padding: .7rem; font-size: 13px; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e5e5e5; } tbody th { text-align: left; }
.ok, .failed { padding: .5rem .8rem; border-left: 5px solid; font-weight: 600; }
.ok { border-color: #009e73; background: #e8f6f1; } .failed { border-color: #c0392b; background: #fbeae7; }
figure { display: inline-block; margin: .8rem .8rem .8rem 0; vertical-align: top; max-width: 100%; }
img { max-width: 100%; } figcaption { color: #555; font-size: 13px; }
"""
_MAX_TABLE_ROWS = 60
_MAX_PLOTTED_COEFFICIENTS = 4
_MAX_COCLUSTERING_TASKS = 3000
_DPI = 130


def build_report(
    title: str, fits: dict[str, Fit], comparison: pd.DataFrame | None, *, unit: str, include_rows: bool
) -> str:
    """Return a page with the heading `title` and one section for each of `fits`.

    Args:
        comparison: the table of `tz.compare`, which also orders the sections, or None for a single fit.
        unit: what `comparison` predicts, "row" or "task".
        include_rows: whether the page may plot the fitted rows.
    """
    elements = [f"<h1>{escape(title)}</h1>", _format_repr(next(iter(fits.values())).data)]
    if comparison is not None:
        question = "another row of a known task" if unit == "row" else "a new task"
        elements += [
            f"<h2>Comparison</h2><p>Which prior best predicts {question}? Higher elpd is better, and an elpd_diff "
            "within about two dse of zero is not a clear difference. The weights are those of the best mixture of the "
            "fits. ok says whether inference worked, and diag_elpd counts unreliable scores.</p>",
            _format_table(comparison.rename_axis(None)),
        ]
    for name in fits if comparison is None else comparison.index:
        elements += _generate_section(name, fits[name], include_rows)
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>taskzoo: {escape(title)}</title><style>{_STYLE}</style></head>'
        f"<body>{''.join(elements)}</body></html>"
    )


def _generate_section(name: str, fit: Fit, include_rows: bool) -> Iterator[str]:
    diagnosis = render_diagnosis(fit.diagnose())
    yield f"<h2>{escape(name)}</h2><p>{escape(fit.title)}</p>"
    yield f'<p class="{"ok" if diagnosis.ok else "failed"}">{escape(diagnosis.verdict)}</p>'
    yield f"<ul>{''.join(f'<li>{escape(str(finding))}</li>' for finding in diagnosis.findings)}</ul>"
    yield _format_repr(fit.model)
    if fit.formula:
        yield f"<p>In R, without the priors: <code>{escape(fit.formula)}</code></p>"
    yield f"<h3>Parameters, with 90% intervals</h3>{_format_table(fit.summary())}"
    if "assignment" in fit.posterior:
        yield f"<h3>Clusters</h3>{_format_table(fit.clusters())}"
    yield "<h3>Plots</h3>"
    for caption, plot in _generate_plots(fit, include_rows):
        yield _render_figure(caption, plot)


def _generate_plots(fit: Fit, include_rows: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield a caption and a function that draws the plot and returns its axes, for each plot that applies to `fit`."""
    posterior = fit.posterior
    data = fit.data
    if "assignment" in posterior:
        if data.n_tasks <= _MAX_COCLUSTERING_TASKS:
            yield "Which tasks share a cluster", partial(plots.coclustering, fit)
        yield "The number of clusters", partial(plots.cluster_count, fit)
        yield "The clusters", partial(plots.clusters, fit)
    if "gate" in posterior and posterior.sizes["cluster"] > 1:
        yield "The gate", partial(plots.gates, fit)
    if "loadings" in posterior:
        yield "The factor loadings", partial(plots.loadings, fit)
    plot_by_task = plots.evolution if isinstance(fit.model.prior, Evolving) else plots.coefficients
    for name in data.inputs[:_MAX_PLOTTED_COEFFICIENTS]:
        yield f"{name}, by task", partial(plot_by_task, fit, name)
    yield "Shrinkage by partial pooling", partial(plots.shrinkage, fit)
    if include_rows and (data.inputs[1:] or data.shared):
        yield "Rows and fitted curves", partial(plots.curves, fit)


def _render_figure(caption: str, plot: Callable[[], Any]) -> str:
    figure = np.ravel(plot())[0].figure
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    pyplot.close(figure)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    width = round(72 * figure.get_figwidth())
    image = f'<img alt="{escape(caption)}" width="{width}" src="data:image/png;base64,{encoded}">'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}</figure>"


def _format_repr(value: object) -> str:
    return f"<pre>{escape(repr(value))}</pre>"


def _format_table(table: pd.DataFrame) -> str:
    html = table.to_html(max_rows=_MAX_TABLE_ROWS, float_format=format_compact, na_rep="", border=0)
    return f'<div class="table">{html}</div>'
