"""Checks the stored symmetry against the model, because a briefly trained feature extractor overstates it."""

import numpy as np

from pgdl_gan.portable.data.views import GENERATED, MIRROR, TRAINING, View
from pgdl_gan.portable.estimation.terms import count_hits
from pgdl_gan.portable.inference.predictions import Predictions

SYMMETRY_VIEWS = (View(TRAINING, MIRROR), View(GENERATED))
MIN_RECALL_RATIO = 0.5


def select_mirrored_classes(predictions: Predictions) -> np.ndarray:
    """Return `is_mirrored` without the classes whose recall on mirrored images is far below that on the samples."""
    (mirror_hits, mirror_counts), (sample_hits, sample_counts) = (count_hits(predictions, [v]) for v in SYMMETRY_VIEWS)
    min_hits = MIN_RECALL_RATIO * mirror_counts * sample_hits / (sample_counts + 1)
    return predictions.is_mirrored & (mirror_hits >= min_hits - 2 * np.sqrt(min_hits))  # two Poisson deviations
