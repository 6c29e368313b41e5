"""The default GAN's step: simultaneous updates, Muon, and the supervision multiplier."""

import numpy as np
import pytest
from helpers import TINY_GAN
from keras import ops
from learners import create_eager_trainer

from pgdl_gan.models.network import unflatten
from pgdl_gan.training.batches import decode_images
from pgdl_gan.training.simultaneous_gan import MULTIPLIER_KEY, SimultaneousGanTrainer


def create_gan_trainer(shape=(8, 8, 3), **overrides):
    return create_eager_trainer(
        {"base": "biggan", "gan": TINY_GAN | {"d_steps": 1, "subclasses": 0} | overrides}, shape
    )


def apply_updates(trainer, state):
    """Return the state after a step whose updates all get the same batch."""
    batches, scalars = trainer.draw_inputs(np.random.default_rng(0), 0, 0.2)
    return trainer.apply_updates(state, lambda _: trainer.batches.load(batches[0]), scalars, ops.fori_loop)


def test_each_network_gets_the_gradient_of_its_own_loss_and_only_the_generator_is_supervised():
    simultaneous, alternating = (
        create_gan_trainer(g_rate=0, d_rate=0, muon_rate=0, simultaneous=value) for value in (True, False)
    )
    actual, expected = (apply_updates(trainer, trainer.initial_state()) for trainer in (simultaneous, alternating))
    for key in ("g.m", "d.m"):  # with beta1=0, these are the gradients
        assert np.abs(expected[key]).max() > 0
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-3 * np.abs(expected[key]).max())
    supervised = apply_updates(simultaneous, simultaneous.initial_state() | {MULTIPLIER_KEY: np.float32(0.5)})
    np.testing.assert_array_equal(supervised["d.m"], actual["d.m"])
    assert np.linalg.norm(supervised["g.m"] - actual["g.m"]) > 0.1 * np.linalg.norm(actual["g.m"])


def test_muon_trains_only_the_hidden_convolutions_with_updates_of_equal_singular_values():
    trainer = create_gan_trainer(g_rate=0, muon_rate=0.1)
    start, variables = trainer.initial_state(), trainer.g.layer.trainable_variables
    updates = unflatten(trainer.step(start, np.random.default_rng(0), 0, 0.5)["g"] - start["g"], variables)
    changed = [np.asarray(update) for update in updates if np.abs(update).max() > 0]
    assert [update.shape for update in changed] == [(3, 3, 8, 8)] * 2
    for update in changed:
        np.testing.assert_allclose(np.linalg.svd(update.reshape(-1, 8))[1][:4], 0.1, rtol=0.35)


def test_the_multiplier_follows_the_shortfall_in_label_probability_between_0_and_1():
    trainer, labels = create_gan_trainer(supervision_rate=0.3), np.eye(3, dtype="float32")
    certain, uniform = 100 * labels, 0 * labels
    for start, real_logits, fake_logits, expected in (
        (0.1, certain, uniform, 0.3),
        (0.9, certain, uniform, 1.0),
        (0.5, certain, certain, 0.5),
        (0.5, uniform, certain, 0.3),
        (0.1, uniform, certain, 0.0),
    ):
        actual = trainer._update_multiplier({MULTIPLIER_KEY: start}, real_logits, fake_logits, labels)
        assert float(actual) == pytest.approx(expected, abs=1e-6)


def test_the_feature_error_is_zero_only_for_the_same_images():
    trainer = create_gan_trainer((16, 16, 3))
    state, batch = trainer.initial_state(), trainer.batches.select_random(np.random.default_rng(0), 8, trainer.flips)
    images = decode_images(trainer.batches.load(batch))
    levels, _ = trainer.d.extract_features(state, images)
    assert float(trainer._compute_feature_error(state, images[:4], levels)) < 1e-6
    assert float(trainer._compute_feature_error(state, images[4:], levels)) > 0.1


@pytest.mark.parametrize(
    ("shape", "overrides"),
    [((1, 1, 4), {}), ((8, 8, 3), {"heads": 0}), ((8, 8, 3), {"d_steps": 2}), ((8, 8, 3), {"r1": 0.1})],
)
def test_recipes_that_need_separate_updates_alternate(shape, overrides):
    trainer = create_gan_trainer(shape, **overrides)
    assert not isinstance(trainer, SimultaneousGanTrainer) and trainer.config.supervision_rate == 0


def test_balanced_inputs_give_the_label_a_share_of_the_variance_like_that_of_z():
    def compute_label_share(is_balanced):
        trainer = create_eager_trainer(
            {"base": "biggan", "gan": {"balanced_inputs": is_balanced}}, (32, 32, 3), classes=43
        )
        generator, conditions = trainer.g.layer, np.eye(43, 43 + trainer.config.subclass_embedding_size, dtype="f")
        z = np.random.default_rng(0).standard_normal((43, generator.z_size), "float32")
        squares = np.square(generator._get_conditions(z, conditions)[0])
        return squares[:, : trainer.config.embedding].sum() / squares.sum()

    assert compute_label_share(False) < 0.1 < 0.4 < compute_label_share(True) < 0.6
