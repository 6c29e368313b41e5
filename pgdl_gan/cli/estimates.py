"""Prints estimates in the terminal."""

from __future__ import annotations

from pgdl_gan.cli.tables import print_table, replace_control_characters
from pgdl_gan.reporting.task_report import TaskReport


def print_estimates(report: TaskReport, list_models: bool) -> None:
    """Print the verdicts and their reasons, after a table of the models if `list_models`."""
    print()
    if list_models:
        header = ["Model", "Accuracy", "95% interval", "Training accuracy", "Verdict"]
        rows = [
            [
                row.model,
                f"{row.accuracy:.3f}",
                f"{row.low:.3f} to {row.high:.3f}",
                f"{row.training_accuracy:.3f}",
                row.verdict,
            ]
            for row in report.ranking.itertuples()
        ]
        if report.true_accuracies:
            header.append("Test accuracy")
            rows = [[*row, f"{report.true_accuracies[row[0]]:.3f}"] for row in rows]
        print_table(header, rows)
        print()
        print(replace_control_characters(report.best_model_summary))
    print(replace_control_characters(f"{report.task_name}: {report.verdict_summary}"))
    for reason, count in report.reason_counts:
        print(f"  {replace_control_characters(reason)} ({count} of {len(report.results)})")
