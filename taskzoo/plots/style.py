"""Axes, colors and non-overlapping labels for all plots."""

from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from matplotlib.axes import Axes

#: The colorblind-safe palette of Okabe and Ito, then gray for all further clusters.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_MAX_LABEL_LENGTH = 28
#: Sizes of tick labels, in points.
_MIN_TICK_SPACING = 6.5
_CHARACTER_WIDTH = 6
_POINTS_PER_INCH = 72


def prepare_axes(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    """Return `ax`, or new axes in a figure of `width` by `height` inches, without the top and right spines."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_color(cluster: int) -> str:
    """Return the color of `cluster`. The index -1, for a new cluster, is gray."""
    return COLORS[min(cluster, len(COLORS) - 1)]


def _split_words(label: Any) -> list[str]:
    return str(label).removesuffix(" 00:00:00").split()


def format_label(label: Any, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `label` truncated in the middle to `max_length` characters, and escaped against mathtext."""
    text = " ".join(_split_words(label))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"
    return text.replace("$", r"\$")


def format_labels(labels: Iterable[Any], max_length: int = _MAX_LABEL_LENGTH) -> list[str]:
    """Return `format_label` of `labels`. If one exceeds `max_length`, common leading and trailing words are elided."""
    word_lists = [_split_words(label) for label in labels]
    if len(word_lists) > 1 and max(len(" ".join(words)) for words in word_lists) > max_length:
        prefix_length = len(commonprefix(word_lists))  # noqa: RUF071
        suffix_length = len(commonprefix([words[::-1] for words in word_lists]))  # noqa: RUF071
        prefix = ["…"] if prefix_length else []
        suffix = ["…"] if suffix_length else []
        word_lists = [prefix + words[prefix_length : len(words) - suffix_length] + suffix for words in word_lists]
    return [format_label(" ".join(words), max_length) for words in word_lists]


def format_cluster_name(cluster: int) -> str:
    """Return the legend entry for the index `cluster`, which is -1 for a new cluster."""
    return "new cluster" if cluster < 0 else f"cluster {cluster}"


def set_tick_labels(ax: Axes, axis_name: str, labels: Iterable[Any], title: str = "") -> None:
    """Put `labels` at positions 0, 1, ... of the axis `axis_name` ("x" or "y") of `ax`, and name it `title`.

    If they do not all fit, only their count is shown, since a subset could be mistaken for the complete list.
    """
    texts = format_labels(labels)
    position = ax.get_position()
    if axis_name == "x":
        axis: Any = ax.xaxis
        pixels = position.width * ax.figure.bbox.width
    else:
        axis = ax.yaxis
        pixels = position.height * ax.figure.bbox.height
    axis_length = pixels / ax.figure.dpi * _POINTS_PER_INCH
    if len(texts) * _MIN_TICK_SPACING > axis_length:
        axis.set_ticks([])
        axis.set_label_text(f"{format_label(title)} ({len(texts):,} in all)")
        return
    is_horizontal = axis_name == "y" or max(map(len, texts)) * _CHARACTER_WIDTH * len(texts) < axis_length
    font_size = min(9.0, 0.85 * axis_length / len(texts))
    axis.set_ticks(range(len(texts)), texts, fontsize=font_size, rotation=0 if is_horizontal else 90)
    axis.set_label_text(format_label(title))


def add_legend(ax: Axes) -> None:
    """Add a legend with at most one entry per color. It is outside `ax`, so that it hides no data."""
    handles, _ = ax.get_legend_handles_labels()
    if len(handles) > 1:
        ax.legend(handles=handles[: len(COLORS)], frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
