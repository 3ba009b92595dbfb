"""Charts as inline SVG."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter
from matplotlib.transforms import Bbox

from confedge.array_types import BoolArray, FloatArray
from confedge.calibration.metrics import compute_precision_recall, compute_reliability_bins

BLUE, ORANGE, GRAY, RED = "#1f6fb2", "#d9730d", "#9aa3ad", "#b42318"
_WIDTH_INCHES = 4.8
_DEFAULT_HEIGHT_INCHES = 3.3
_TRADEOFF_HEIGHT_INCHES = 4.0
_POINTS_PER_INCH = 72
# The geometry of marker labels, in points.
_LABEL_FONT_SIZE = 8
_LABEL_DIGIT_WIDTH, _LABEL_PADDING = 5.2, 3
_MARKER_SIZE = 6
_STAR_SIZE = 14
_LABEL_DISTANCES = range(11, 150, 5)
_LABEL_DIRECTION_COUNT = 16
_RC_PARAMS: Any = {
    "svg.fonttype": "none",  # Emit text elements, which are much smaller than glyph outlines.
    "text.parse_math": False,  # A dollar sign in a label is not TeX.
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}

Point = tuple[float, float]  # x, y


def render_tradeoff_chart(
    plans: Sequence[Point],
    single_models: Sequence[Point],
    selected_plan: Point,
    min_accuracy: float,
    x_label: str,
    y_label: str,
    first_failure: Point | None = None,
) -> str:
    """Plot (latency, accuracy) points and the budget line at `min_accuracy`.

    `single_models` are numbered from 1. `first_failure` is the plan at which the sequence of tests stopped, if any.
    """

    def draw_chart(axes: Axes) -> None:
        axes.set_xscale("log")
        # Without a range of its own, Matplotlib warns when every point has the same x.
        axes.update_datalim([(selected_plan[0] * factor, min_accuracy) for factor in (0.95, 1.05)])
        if plans:
            axes.plot(*zip(*plans, strict=True), ".", color=BLUE, markersize=3, label="candidate plans")
        axes.plot(*zip(*single_models, strict=True), "s", color=GRAY, markersize=_MARKER_SIZE, label="single models")
        axes.plot(*selected_plan, "*", color=ORANGE, markersize=_STAR_SIZE, label="selected plan", zorder=3)
        axes.axhline(min_accuracy, color=GRAY, linestyle="--", linewidth=1, label="budget")
        if first_failure:
            axes.axvline(first_failure[0], color=RED, linestyle=":", linewidth=1.2, label="certification stopped")
        axes.margins(0.08)
        _set_log_ticks(axes.xaxis)
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.figure.legend(loc="outside upper center", ncols=3, columnspacing=1, handletextpad=0.3)
        _number_markers(axes, single_models, selected_plan)

    return _render_svg(draw_chart, x_label, y_label, _TRADEOFF_HEIGHT_INCHES)


def _number_markers(axes: Axes, markers: Sequence[Point], star: Point) -> None:
    """Put each marker's number at the nearest free position, with a line to the marker. This fixes the layout."""
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")

    def create_box(x: float, y: float, width: float, height: float) -> Bbox:
        return Bbox.from_bounds(x - width / 2, y - height / 2, width, height)

    star_position, *positions = axes.transData.transform([star, *markers]).tolist()
    occupied_boxes = [create_box(x, y, _MARKER_SIZE, _MARKER_SIZE) for x, y in positions]
    occupied_boxes.append(create_box(star_position[0], star_position[1], _STAR_SIZE, _STAR_SIZE))
    angles = [-2 * math.pi * index / _LABEL_DIRECTION_COUNT for index in range(_LABEL_DIRECTION_COUNT)]
    offsets = [(radius * math.cos(angle), radius * math.sin(angle)) for radius in _LABEL_DISTANCES for angle in angles]
    for number, (marker, (x, y)) in enumerate(zip(markers, positions, strict=True), start=1):
        size = (_LABEL_DIGIT_WIDTH * len(str(number)) + _LABEL_PADDING, _LABEL_FONT_SIZE + _LABEL_PADDING)
        for offset in offsets:
            box = create_box(x + offset[0], y + offset[1], *size)
            if all(axes.bbox.contains(*corner) for corner in box.get_points()) and not box.count_overlaps(
                occupied_boxes
            ):
                break
        occupied_boxes.append(box)
        axes.annotate(
            str(number),
            marker,
            xytext=offset,
            textcoords="offset points",
            fontsize=_LABEL_FONT_SIZE,
            ha="center",
            va="center",
            arrowprops={"arrowstyle": "-", "color": GRAY, "linewidth": 0.6, "shrinkA": 6, "shrinkB": 0, "patchA": None},
        )


def render_bar_chart(values: dict[str, float], x_label: str, value_format: str) -> str:
    """Plot one horizontal bar per item of `values`, labelled by a `value_format` such as "{:.1%}"."""

    def draw_chart(axes: Axes) -> None:
        bars = axes.barh(list(values), list(values.values()), color=BLUE)
        axes.bar_label(bars, fmt=value_format, padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.set_xticks([])

    return _render_svg(draw_chart, x_label, height_inches=0.8 + 0.45 * len(values))


def render_flops_latency_chart(points: dict[str, Point], reference: Point) -> str:
    """Plot named (multiply-adds, milliseconds) points, and the line through `reference` where they are proportional."""
    reference_flops, reference_ms = reference
    min_flops = min(flops for flops, _ in points.values())

    def draw_chart(axes: Axes) -> None:
        axes.plot(
            [min_flops / 1e6, reference_flops / 1e6],
            [reference_ms * min_flops / reference_flops, reference_ms],
            "--",
            color=GRAY,
            linewidth=1,
            label="latency proportional to FLOPs",
        )
        for (name, (flops, latency_ms)), marker in zip(points.items(), "*sov^D", strict=False):
            axes.plot(flops / 1e6, latency_ms, marker, markersize=9, label=name)
        axes.set(xscale="log", yscale="log")
        _set_log_ticks(axes.yaxis)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())

    return _render_svg(draw_chart, "million multiply-adds per image", "measured latency (ms)")


def render_precision_recall_chart(confidence: FloatArray, is_correct: BoolArray) -> str:
    """Plot precision and recall against the confidence threshold. Both arrays have one element per image."""
    thresholds, precision, recall = compute_precision_recall(confidence, is_correct)

    def draw_chart(axes: Axes) -> None:
        axes.plot(thresholds, precision, color=BLUE, label="precision")
        axes.plot(thresholds, recall, color=ORANGE, label="recall")
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))

    return _render_svg(draw_chart, "confidence threshold")


def render_reliability_diagram(confidence: FloatArray, is_correct: BoolArray, y_label: str) -> str:
    """Plot each confidence bin's accuracy against its mean confidence. Both arrays have one element per image."""
    mean_confidences, accuracies, image_counts = compute_reliability_bins(confidence, is_correct)

    def draw_chart(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1, label="perfect calibration")
        marker_areas = 10 + 200 * image_counts / image_counts.max()
        axes.scatter(mean_confidences, accuracies, s=marker_areas, c=BLUE, alpha=0.8)
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))

    return _render_svg(draw_chart, "confidence (marker area shows the image count)", y_label)


def _render_svg(
    draw_chart: Callable[[Axes], None], x_label: str, y_label: str = "", height_inches: float = _DEFAULT_HEIGHT_INCHES
) -> str:
    """Call `draw_chart` on new axes and return the figure's `<svg>` element, without the XML prolog or metadata."""
    buffer = io.StringIO()
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(figsize=(_WIDTH_INCHES, height_inches), dpi=_POINTS_PER_INCH, layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        draw_chart(axes)
        legend_handles, _ = axes.get_legend_handles_labels()
        if legend_handles and not figure.legends:
            axes.legend()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _set_log_ticks(axis: Axis) -> None:
    """Put plain decimal labels at each power of ten, and at 2 and 5 times it if there is room."""
    lower_limit, upper_limit = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if upper_limit < 1000 * lower_limit else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
