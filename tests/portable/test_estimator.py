"""The image estimator, on simulated predictions whose true accuracy is known exactly."""

import numpy as np
import pytest

from pgdl_gan.portable.data.views import GENERATED, MIRROR, PAIRED_AUGMENTATIONS, STRONG, TRAINING, View
from pgdl_gan.portable.estimation.coefficients import COEFFICIENTS
from pgdl_gan.portable.estimation.estimator import compute_estimate
from pgdl_gan.portable.estimation.probit import from_probit, probit
from pgdl_gan.portable.estimation.symmetry import select_mirrored_classes
from pgdl_gan.portable.estimation.terms import compute_class_shift, smooth_hits
from pgdl_gan.portable.inference.predictions import Predictions, compute_margins

COUNT = 10_000
LABELS = np.arange(COUNT) % 10
META = {"classes": list(range(10)), "relabel": True}


def scale_lead(accuracy, factor):
    return from_probit(probit(0.1) + factor * (probit(accuracy) - probit(0.1)))


def simulate(accuracy, sample_quality=1.0, mild_robustness=0.9, mirror_accuracy=None, mirrored_count=10, seed=0):
    """A model that fits its training set. The samples and each augmentation scale its lead over chance."""
    rng = np.random.default_rng(seed)
    mirror_accuracy = mirror_accuracy or accuracy + COEFFICIENTS.mirror_retention * (1 - accuracy)
    accuracies = {View(TRAINING, MIRROR): mirror_accuracy, View(GENERATED): scale_lead(accuracy, sample_quality)}
    retained_accuracy = accuracy + COEFFICIENTS.augmented_retention * (mirror_accuracy - accuracy)
    for name in PAIRED_AUGMENTATIONS:
        robustness = mild_robustness ** (3 if name == STRONG else 1)
        accuracies[View(TRAINING, name)] = scale_lead(retained_accuracy, robustness)
        accuracies[View(GENERATED, name)] = scale_lead(accuracy, sample_quality * robustness)
    margins = {view: rng.normal(probit(value), size=COUNT) for view, value in accuracies.items()}
    margins[View(TRAINING)] = np.ones(COUNT)
    return Predictions({TRAINING: LABELS, GENERATED: LABELS}, "gan", np.arange(10) < mirrored_count, margins)


@pytest.mark.parametrize("sample_quality", [0.6, 1.0, 1.2])
@pytest.mark.parametrize("robustness", [0.8, 0.95])
@pytest.mark.parametrize("accuracy", [0.5, 0.9])
def test_the_estimate_depends_on_neither_the_sample_quality_nor_the_robustness(accuracy, robustness, sample_quality):
    estimate = compute_estimate(META, simulate(accuracy, sample_quality, robustness))
    assert estimate.accuracy == pytest.approx(accuracy, abs=0.015 + 2 * estimate.standard_error)
    assert estimate.standard_error < 0.02 and estimate.low < accuracy < estimate.high
    assert sum(estimate.sources.values()) == pytest.approx(1) and estimate.sources.keys() == estimate.by_source.keys()


def test_the_mirror_weight_falls_continuously_as_the_mirrored_images_are_memorized():
    estimates = [compute_estimate(META, simulate(0.7, mirror_accuracy=value)) for value in np.linspace(0.72, 1, 57)]
    assert estimates[0].sources[MIRROR] > 0.3 and estimates[-1].sources[MIRROR] < 0.05
    accuracies = np.array([estimate.accuracy for estimate in estimates])
    assert np.abs(np.diff(accuracies)).max() < 0.01 and np.abs(accuracies - 0.7).max() < 0.05


def test_without_symmetric_classes_there_is_no_mirror_reading():
    estimate = compute_estimate(META, simulate(0.8, mirror_accuracy=1.0, mirrored_count=0))
    assert MIRROR not in estimate.sources and estimate.accuracy == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("mirrored_count", [10, 6])
def test_the_standard_error_matches_the_scatter_between_draws(mirrored_count):
    estimates = [compute_estimate(META, simulate(0.7, mirrored_count=mirrored_count, seed=seed)) for seed in range(60)]
    scatter = np.std([estimate.accuracy for estimate in estimates])
    assert np.mean([estimate.standard_error for estimate in estimates]) == pytest.approx(scatter, rel=0.3)


def test_samples_at_chance_or_no_samples_widen_the_interval():
    predictions = simulate(0.8)
    margins = {view: values for view, values in predictions.margins.items() if view.dataset == TRAINING}
    without_samples = predictions._replace(labels={TRAINING: LABELS}, source="", margins=margins)
    baseline = compute_estimate(META, predictions)
    for degraded in (without_samples, simulate(0.8, sample_quality=0)):
        estimate = compute_estimate(META, degraded)
        assert estimate.verdict == "unresolved" and estimate.low < 0.8 < estimate.high
        assert estimate.high - estimate.low > 2 * (baseline.high - baseline.low)
        assert "budget" in estimate.reasons[0]


def shift_sample_classes(predictions, shift):
    """Make the samples of even classes easier, and those of odd classes harder, by `shift` probits."""
    offsets = np.where(LABELS % 2, -shift, shift)
    margins = {view: values + offsets * (view.dataset == GENERATED) for view, values in predictions.margins.items()}
    return predictions._replace(margins=margins)


def test_samples_whose_classes_are_unevenly_difficult_widen_the_interval():
    even = simulate(0.6)
    uneven = shift_sample_classes(even, 0.6)
    assert compute_class_shift(even) < 0.05 and compute_class_shift(uneven) == pytest.approx(0.6, abs=0.06)
    narrow, wide = (compute_estimate(META, predictions) for predictions in (even, uneven))
    assert wide.high - wide.low > 2 * (narrow.high - narrow.low) and wide.verdict != "reliable"
    assert "classes" in wide.reasons[0]


def test_sampling_noise_in_small_classes_is_no_class_shift():
    predictions, labels = simulate(0.6), np.arange(COUNT) % 1000
    small_classes = predictions._replace(labels={TRAINING: labels, GENERATED: labels}, is_mirrored=np.ones(1000, bool))
    assert compute_class_shift(small_classes) < 0.15  # the noise alone is 0.55


def test_a_class_that_is_never_predicted_has_an_accuracy_of_zero():
    predictions = simulate(0.9)
    margins = {view: np.where(LABELS == 3, -5, values) for view, values in predictions.margins.items()}
    estimate = compute_estimate(META, predictions._replace(margins=margins))
    assert estimate.per_class[3] == 0 and np.mean(list(estimate.per_class.values())) == pytest.approx(estimate.accuracy)


def test_a_model_at_chance_on_its_training_set_is_unresolved():
    predictions = simulate(0.5)
    margins = dict.fromkeys(predictions.margins, np.where(LABELS == 0, 1, -1))
    estimate = compute_estimate(META, predictions._replace(margins=margins))
    assert estimate.verdict == "unresolved" and "likely cause" in estimate.reasons[0]
    assert estimate.accuracy == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("accuracy", [0.2, 0.5, 0.9, 0.99])
def test_smoothed_hits_keep_the_mean_and_reduce_the_noise_of_a_paired_difference(accuracy):
    rng = np.random.default_rng(0)
    first = rng.normal(size=200_000)
    margins = probit(accuracy) + np.stack([first, 0.9 * first + np.sqrt(0.19) * rng.normal(size=len(first))])
    hits, smoothed = np.float64(margins > 0), np.stack([smooth_hits(values) for values in margins])
    assert smoothed.mean() == pytest.approx(hits.mean(), abs=0.01 * min(accuracy, 1 - accuracy))
    assert np.diff(smoothed, axis=0).var() < 0.85 * np.diff(hits, axis=0).var()


def test_margins_are_equal_for_logits_and_probabilities_and_exact_for_labels():
    logits, labels = np.random.default_rng(0).normal(0, 3, (500, 10)).astype("float32"), LABELS[:500]
    margins, is_correct = compute_margins(logits, labels), logits.argmax(1) == labels
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    with_absent_class = np.pad(probabilities, ((0, 0), (0, 1)), constant_values=-1e30)
    np.testing.assert_allclose(compute_margins(with_absent_class, labels), margins, atol=1e-4)
    np.testing.assert_array_equal(margins > 0, is_correct)
    one_hot = np.eye(10, dtype="float32")[logits.argmax(1)]
    np.testing.assert_array_equal(smooth_hits(compute_margins(one_hot, labels)), is_correct)
    np.testing.assert_array_equal(compute_margins(0 * logits, labels) > 0, labels == 0)


def test_a_class_whose_flips_the_model_rejects_is_not_mirrored():
    predictions, view = simulate(0.5), View(TRAINING, MIRROR)
    assert select_mirrored_classes(predictions).all()
    margins = predictions.margins | {view: predictions.margins[view] - 1.5 * (LABELS == 7)}
    assert np.flatnonzero(~select_mirrored_classes(predictions._replace(margins=margins))).tolist() == [7]
