"""Line charts as SVG data URLs. They contain no user-provided text, because their legends are in the HTML page."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

_FIGURE_INCHES = (4.2, 3)
_MAX_POINT_COUNT = 400
_SPARSE_POINT_COUNT = 30  # a line with fewer points shows each as a dot


class Line(NamedTuple):
    """One curve of a chart, optionally with one point (x, y) that is marked by a circle."""

    x: Float[np.ndarray, " n"]
    y: Float[np.ndarray, " n"]
    color: str
    marked_point: tuple[float, float] | None = None


def get_palette_color(index: int) -> str:
    """Returns a hex color of Matplotlib's tab20: first its ten dark colors, and then their light variants."""
    return mpl.colors.to_hex(mpl.colormaps["tab20"]((2 * index + index // 10) % 20))


def draw_chart(lines: Sequence[Line], x_label: str, y_label: str, *, unit_axes: bool = False) -> str:
    """Returns the chart as a data URL. With `unit_axes`, both axes range from 0 to 1."""
    figure = Figure(figsize=_FIGURE_INCHES, layout="constrained")
    axes = figure.subplots()
    for line in lines:
        shows_points = len(line.x) < _SPARSE_POINT_COUNT and not unit_axes
        marker = "." if shows_points else ""
        axes.plot(_downsample(line.x), _downsample(line.y), color=line.color, linewidth=1.5, marker=marker)
        if line.marked_point:
            axes.plot(*line.marked_point, "o", color=line.color, markeredgecolor="black")
    axes.set(xlabel=x_label, ylabel=y_label)
    if unit_axes:
        axes.set(xlim=(0, 1), ylim=(0, 1.02))  # the margin keeps a line at y = 1 visible
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    svg_buffer = io.BytesIO()
    figure.savefig(svg_buffer, format="svg", metadata={"Date": None})
    return encode_data_url("image/svg+xml", svg_buffer.getvalue())


def encode_data_url(media_type: str, content: bytes) -> str:
    """Returns a base64 data URL of `content`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _downsample(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " points"]:
    """Returns at most `_MAX_POINT_COUNT` means of consecutive values, which also smooths a long run's loss."""
    if len(values) <= _MAX_POINT_COUNT:
        return values
    return np.array([chunk.mean() for chunk in np.array_split(values, _MAX_POINT_COUNT)])
