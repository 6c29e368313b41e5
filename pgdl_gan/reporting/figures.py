"""The report's figures. Users' names are drawn as plain text, never as TeX."""

from __future__ import annotations

import base64
import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pgdl_gan import outputs

if TYPE_CHECKING:
    from pgdl_gan.reporting.task_report import TaskReport

COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
MAX_PANELS = 9
MAX_RANKED_MODELS = 40
_FILE_TYPES = {"svg": (outputs.SVG_FIGURE, "Date"), "pdf": (outputs.PDF_FIGURE, "CreationDate")}
"""For each suffix, the output format and the metadata key of the date, which is omitted for reproducibility."""


def _to_data_url(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def escape_label(text: Any) -> str:
    return str(text)[:40].replace("$", r"\$")


def create_panels(count: int, height: float = 3.0) -> tuple[Figure, Sequence[Any]]:
    """Return a figure and its `count` axes, each `height` inches high."""
    column_count = 2 if count == 4 else min(count, 3)
    row_count = math.ceil(count / column_count)
    total_width, total_height = 3.4 * column_count, height * row_count
    figure = Figure(figsize=(total_width, total_height), dpi=100)
    figure.subplots_adjust(0.75 / total_width, 0.55 / total_height, 0.98, 1 - 0.3 / total_height, 0.33, 0.42)
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=8)
    return figure, axes


def draw_identity_line(axis: Any, through: float) -> None:
    axis.axline((through, through), slope=1, color="grey", linestyle="--", linewidth=1, label="y = x")


def _get_figure_path(output_directory: Path, name: str, suffix: str) -> Path:
    return output_directory / "figures" / f"{name}.{suffix}"


def check_figure_writable(output_directory: Path, name: str) -> None:
    for suffix, (output_format, _) in _FILE_TYPES.items():
        output_format.check_writable(_get_figure_path(output_directory, name, suffix))


def save_figure(figure: Figure, output_directory: Path, name: str) -> None:
    """Write figures/<name>.svg and .pdf, with TrueType fonts as journals require."""
    for suffix, (output_format, date_key) in _FILE_TYPES.items():
        with (
            output_format.open_file(_get_figure_path(output_directory, name, suffix)) as file,
            matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "pgdl-gan"}),
            warnings.catch_warnings(action="ignore"),
        ):
            figure.savefig(file, format=suffix, metadata={date_key: None})


def render_data_url(figure: Figure) -> str:
    png = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # glyphs that the font lacks
        figure.savefig(png, format="png", metadata={"Software": None})
    return _to_data_url(png)


def plot_against_ground_truth(report: TaskReport) -> Figure:
    """Plot predictions against true values, in one panel per varying hyperparameter, coloured by its value."""
    ground_truth, has_estimates = report.ground_truth, report.has_estimates
    assert ground_truth
    actual = ground_truth.test_accuracy if has_estimates else ground_truth.gaps
    predicted = report.get_column("accuracy" if has_estimates else "value")
    hyperparameters = {name: np.array(list(map(str, values))) for name, values in ground_truth.current.items()}
    groupings = {name: values for name, values in hyperparameters.items() if len(set(values)) > 1}
    figure, axes = create_panels(min(len(groupings) or 1, MAX_PANELS))
    if not groupings and len(actual) <= len(COLORS):  # one colour per model
        groupings = {"": np.array(ground_truth.models)}
        figure.set_size_inches(5, 4.5)
    for axis, (name, values) in zip(axes, (groupings or {"": np.full(len(actual), "all")}).items(), strict=False):
        levels = list(dict.fromkeys(values))
        for index, level in enumerate(levels):
            mask, colour = values == level, COLORS[index % len(COLORS)]
            axis.scatter(actual[mask], predicted[mask], 16, colour, label=escape_label(level), alpha=0.85)
        if has_estimates:
            axis.vlines(actual, report.get_column("low"), report.get_column("high"), "#c5ccd6", linewidth=1, zorder=0)
            draw_identity_line(axis, actual.mean())
        axis.set_title(escape_label(name), fontsize=10)
        axis.set_xlabel("test accuracy" if has_estimates else "true gap", fontsize=9)
        axis.set_ylabel("predicted accuracy" if has_estimates else report.measure_label, fontsize=9)
        if len(levels) <= len(COLORS):
            axis.legend(fontsize=8, frameon=False, handletextpad=0.2)
    return figure


def plot_ranking(report: TaskReport) -> Figure:
    """Plot the highest predictions by model name, with their intervals."""
    values = report.get_column("accuracy" if report.has_estimates else "value")
    order = np.argsort(values)[-MAX_RANKED_MODELS:]
    figure = Figure(figsize=(7, 0.9 + 0.25 * len(order)), dpi=100, layout="constrained")
    axis, y = figure.add_subplot(), np.arange(len(order))
    axis.spines[["top", "right"]].set_visible(False)
    if report.has_estimates:
        axis.hlines(y, report.get_column("low")[order], report.get_column("high")[order], "#9fb4c7")
    axis.plot(values[order], y, "o", markersize=5, color=COLORS[0])
    axis.set_yticks(y, [escape_label(report.model_names[index]) for index in order], fontsize=9)
    axis.set_xlabel("predicted test accuracy" if report.has_estimates else report.measure_label)
    axis.set_ylim(-0.6, len(order) - 0.4)
    return figure


def plot_training_curves(training_reports: dict[str, Any]) -> Figure | None:
    """Plot the losses and quality metrics in a test set's `meta["reports"]`, or return None if it has none."""
    series = [
        (name, key == "checks", report[key])
        for name, report in training_reports.items()
        for key in ("curve", "checks")
        if report.get(key)
    ]
    if not series:
        return None
    figure, axes = create_panels(len(series), 2.5)
    for axis, (name, is_quality, points) in zip(axes, series, strict=True):
        metrics = [metric for metric in points[0] if metric != "step" and (is_quality or "loss" in metric)]
        for colour, metric in zip(COLORS, metrics, strict=False):
            steps, values = zip(*((point["step"], point[metric]) for point in points), strict=True)
            style = "o-" if is_quality else "-"
            axis.plot(steps, values, style, color=colour, markersize=3, linewidth=1, label=escape_label(metric))
        axis.set_title(escape_label(f"{name}: {'sample quality' if is_quality else 'loss'}"), fontsize=10)
        axis.set_xlabel("step", fontsize=9)
        axis.legend(fontsize=7, frameon=False)
    return figure


def plot_ratio_histograms(ratios: dict[str, np.ndarray]) -> Figure:
    figure, axes = create_panels(len(ratios))
    for axis, (name, values) in zip(axes, ratios.items(), strict=True):
        axis.hist(values, 15, color=COLORS[0])
        axis.axvline(1, color="grey", linestyle="--")
        axis.set_xlabel(name, fontsize=9)
        axis.set_ylabel("classifiers", fontsize=9)
    return figure


def render_nearest_neighbours(samples: np.ndarray, neighbours: np.ndarray) -> str:
    """Return a data URL of quantized images in two rows, or of vectors as points in their first two features."""
    if samples.shape[1] == 1:
        figure, (axis,) = create_panels(1)
        for colour, label, vectors in ((COLORS[0], "samples", samples), (COLORS[1], "nearest training", neighbours)):
            points = vectors[:, 0, 0, :2] / np.iinfo(vectors.dtype).max
            axis.scatter(points[:, 0], points[:, -1], 6, colour, label=label)
        axis.legend(fontsize=8)
        return render_data_url(figure)
    tiles = np.stack([samples, neighbours])
    low, high = np.percentile(neighbours, [1, 99])  # standardized images use little of their range
    tiles = (255 * ((tiles - low) / max(high - low, 1)).clip(0, 1)).astype(np.uint8)
    tiles = tiles[..., :3] if tiles.shape[-1] >= 3 else tiles[..., :1].repeat(3, -1)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    png = io.BytesIO()
    Image.fromarray(np.concatenate([np.concatenate(list(row), 1) for row in tiles])).save(png, "png")
    return _to_data_url(png)
