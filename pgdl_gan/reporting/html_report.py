"""A self-contained HTML report of a run, with its main figures beside it as files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from pgdl_gan import outputs
from pgdl_gan.evaluation import frechet
from pgdl_gan.portable.console import format_duration
from pgdl_gan.reporting import figures
from pgdl_gan.reporting.task_report import TaskReport
from pgdl_gan.synthesis.summary import WEAK_FIDELITY, get_reference_accuracies

REPORT_FILE = "report.html"


def check_report_writable(output_directory: Path, task_name: str, has_ground_truth: bool, has_frechet: bool) -> None:
    """Raise `PgdlError` if `write_report` could not write the page or one of this task's figures."""
    outputs.REPORT.check_writable(output_directory / REPORT_FILE)
    for name in ["ranking", *["truth"] * has_ground_truth, *["frechet-well-trained", "frechet-all"] * has_frechet]:
        figures.check_figure_writable(output_directory, f"{task_name}.{name}")


def write_report(output_directory: Path, reports: Sequence[TaskReport]) -> None:
    def save_and_embed(figure: Figure, task_name: str, name: str) -> str:
        figures.save_figure(figure, output_directory, f"{task_name}.{name}")
        return figures.render_data_url(figure)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(
        reports=reports,
        figures=figures,
        frechet=frechet,
        save_and_embed=save_and_embed,
        format_duration=format_duration,
        get_held_out_accuracies=get_reference_accuracies,
        min_fidelity=WEAK_FIDELITY,
    )
    outputs.REPORT.save_text(output_directory / REPORT_FILE, page)
