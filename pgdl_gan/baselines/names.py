"""The measures' names, separate from their code so that `--help` needs no backend."""

from pgdl_gan.portable.estimate import SYNTHETIC

BASELINES = (
    "dbi-mixup",
    "mixup-margin",
    "augment-margin",
    "r2a",
    "vpm",
    "kv-margin",
    "gi",
    "pal",
    "constrained-margin",
)
MEASURES = (SYNTHETIC, *BASELINES)
"""Measures that give one number per model, which CMI can score."""
SIGNATURES = ("qrt+log", "qrt+log+unnorm", "moment+log")
"""Measures that give 20 numbers per model, which a calibration maps to a prediction."""
