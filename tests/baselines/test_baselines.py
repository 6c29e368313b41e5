import keras
import numpy as np
import pytest
from helpers import create_linear_weights, make_blobs
from scipy.optimize import linear_sum_assignment

from pgdl_gan import PgdlError
from pgdl_gan.baselines.margins import compute_margins, compute_signature
from pgdl_gan.baselines.measures import compute_baseline
from pgdl_gan.baselines.names import BASELINES
from pgdl_gan.baselines.recent import compute_leading_components, compute_wasserstein_distance, solve_assignment
from pgdl_gan.baselines.winners import compute_davies_bouldin_index
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.tasks.models import build_model, define_layer


def create_classifier(x, y, noise):
    """Return an identity 1x1 convolution, followed by the nearest-mean rule with `noise` in its weights."""
    channels = x.shape[-1]
    model = build_model(
        [
            define_layer("Conv2D", filters=channels, kernel_size=1),
            define_layer("Flatten"),
            define_layer("Dense", units=4),
        ],
        x.shape[1:],
        "test",
    )
    model.set_weights([np.eye(channels)[None, None], np.zeros(channels), *create_linear_weights(x, y, noise)])
    return model


def test_margins_of_a_linear_model_are_exact():
    x, y = make_blobs(150)
    model, indices = create_classifier(x, y, 1), np.arange(150)
    logits, kernel = np.array(model(x)), model.get_weights()[2].T
    runner_up = np.where(np.eye(4)[y], -np.inf, logits).argmax(1)
    ((distances, variances),) = compute_margins(model, x, y, [1])
    np.testing.assert_allclose(
        distances,
        (logits[indices, y] - logits[indices, runner_up]) / np.linalg.norm(kernel[y] - kernel[runner_up], axis=1),
        atol=1e-3,
    )
    np.testing.assert_allclose(variances, x.var(0).ravel(), rtol=1e-3)
    plain, unnormalized, moments = (
        compute_signature(name, model, read_once((x, y))) for name in ("qrt+log", "qrt+log+unnorm", "moment+log")
    )
    positive, scale = distances[distances > 0], np.sqrt(variances.sum())
    assert plain.shape == (20,) and unnormalized[2] == pytest.approx(np.log(np.median(positive)), abs=1e-3)
    np.testing.assert_allclose(unnormalized - plain, np.log(scale), atol=1e-3)
    assert moments[1] == pytest.approx(np.log(np.mean((positive / scale) ** 2)), abs=1e-3)


def test_davies_bouldin_index_matches_a_worked_example():
    assert compute_davies_bouldin_index(np.array([[0.0], [2], [10], [14]]), np.array([0, 0, 5, 5])) == pytest.approx(
        (1 + 2) / 11
    )


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("name", [name for name in BASELINES if name not in ("pal", "constrained-margin")])
def test_each_baseline_has_its_released_sign_for_any_channel_count(name, channels):
    x, y = make_blobs(200, shape=(8, 8, channels))
    training = read_once((x, y))
    good, poor = (compute_baseline(name, create_classifier(x, y, noise), training) for noise in (0, 3))
    if name == "vpm":  # reads only the last layer's input, which is the same in both models
        assert good == poor and 0 < good < 0.25
    else:
        assert good > poor if name == "r2a" else good < poor


def test_baseline_rejects_unsupported_models_and_inputs():
    x, y = make_blobs(50, shape=(4,))
    inputs = keras.Input((4,))
    functional = keras.Model(inputs, keras.layers.Dense(4)(inputs))
    for name, message in (("r2a", "augments images"), ("vpm", "Sequential")):
        with pytest.raises(PgdlError, match=message):
            compute_baseline(name, functional, read_once((x, y)))


def test_wasserstein_distance_uses_the_optimal_matching():
    assert compute_wasserstein_distance(np.array([[0.0], [10]]), np.array([[13.0], [1]])) == pytest.approx(2)


def test_constrained_margin_of_a_linear_model_is_the_distance_within_the_leading_components():
    x, y = make_blobs(200)
    model, training = create_classifier(x, y, 0), read_once((x, y))
    axes, deviations = compute_leading_components(training.get_inputs(slice(None)).reshape(200, -1))
    logits, kernel = np.array(model(x)), model.get_weights()[2].T @ axes.T
    logit_margins = logits[np.arange(200), y, None] - logits
    distances = np.where(
        np.eye(4)[y], np.inf, logit_margins / (np.linalg.norm(kernel[y][:, None] - kernel, axis=-1) + 1e-12)
    ).min(1)
    assert 1 <= len(deviations) < 10
    assert compute_baseline("constrained-margin", model, training) == pytest.approx(
        -distances[distances > 0].mean(), rel=0.02
    )


def test_gi_and_pal_of_a_constant_classifier():
    x, y = make_blobs(200)
    constant, training = (lambda batch: np.tile([1.0, 0, 0, 0], (len(batch), 1))), read_once((x, y))
    assert compute_baseline("gi", constant, training) == pytest.approx(np.mean(y != 0))
    assert compute_baseline("pal", constant, training) == pytest.approx((1 - 0.4**2) / 0.1**2, rel=0.01)


@pytest.mark.parametrize("size", [1, 7, 60])
@pytest.mark.parametrize("cost_count", [3, 10_000])
def test_assignment_has_the_total_cost_of_scipy(size, cost_count):
    costs = np.random.default_rng(0).integers(cost_count, size=(size, size)).astype(float)
    matched_rows = solve_assignment(costs)
    assert sorted(matched_rows) == list(range(size))
    assert costs[matched_rows, np.arange(size)].sum() == costs[linear_sum_assignment(costs)].sum()
