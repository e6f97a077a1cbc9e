"""HTML representations for notebooks. User-supplied text is always escaped."""

from html import escape

import pandas as pd

#: Larger tables are truncated in the middle.
_MAX_ROWS = 24
_MAX_COLUMNS = 12


def format_html(text: str, table: pd.DataFrame | None = None) -> str:
    """Return HTML with the first line of `text` in bold, its other lines preformatted, and then `table`."""
    heading, _, body = text.partition("\n")
    elements = [f"<p><b>{escape(heading)}</b></p>"]
    if body:
        elements.append(f'<pre style="white-space: pre-wrap">{escape(body)}</pre>')
    if table is not None:
        elements.append(
            table.to_html(max_rows=_MAX_ROWS, max_cols=_MAX_COLUMNS, float_format=format_compact, na_rep="")
        )
    return f"<div>{''.join(elements)}</div>"


def format_compact(value: float) -> str:
    """Return `value` to four significant digits, or as an integer if its magnitude is between 1e4 and 1e12."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
