"""A text summary of a synthetic test set."""

from __future__ import annotations

from pgdl_gan.portable import schema
from pgdl_gan.portable.console import format_duration
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.synthesis.quality import Quality

WEAK_FIDELITY = 0.6


def get_reference_accuracies(test_set: SyntheticTestSet) -> dict[str, float]:
    """Return each reference classifier's accuracy on the training examples that it was held out from."""
    return {name: float(test_set.meta["reports"][name]["accuracy"]) for name in test_set.meta["references"]}


def format_summary_lines(entry_name: str, test_set: SyntheticTestSet) -> list[str]:
    meta, reports = test_set.meta, test_set.meta["reports"]
    lines = [
        f"Synthetic set {entry_name}: recipe {meta['recipe']['name']}, made in {format_duration(meta['seconds'])} "
        f"of a {format_duration(meta['budget'])} budget ({meta['device']})."
    ]
    if meta["recipe"]["name"] == schema.IMPORTED:
        lines = [f"Synthetic set {entry_name}: imported from another generator."]
    if accuracies := get_reference_accuracies(test_set):
        lines.append(f"  feature extractor: accuracy {accuracies[schema.FEATURE_EXTRACTOR]:.3f} on held-out examples")
    for source, samples in test_set.sources.items():
        line = f"  {source}: {len(samples.labels):,} samples"
        if "quality" in reports.get(source, {}):
            quality = Quality(**reports[source]["quality"])
            line += f"; {quality}" + " (weak)" * (quality.fidelity < WEAK_FIDELITY)
        lines.append(line)
    rejected = {source: reason for source, reason in meta["left_out"].items() if source in schema.GENERATED_SOURCES}
    return lines + [f"  {source}: left out, because {reason}" for source, reason in rejected.items()]
