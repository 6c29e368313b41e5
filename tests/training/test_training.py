import time

import numpy as np
import pytest
from helpers import TINY_GAN, run_python
from keras import ops
from learners import create_eager_backend, create_eager_trainer, create_trainer, run_one_step, run_to_end

from pgdl_gan.cache.workspace import Workspace
from pgdl_gan.portable import archive
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.training.augment import UNIFORM_COUNT
from pgdl_gan.training.backend_tensorflow import TensorFlowBackend
from pgdl_gan.training.checkpoints import restore_run, train_with_checkpoints
from pgdl_gan.training.loop import Run, train
from pgdl_gan.training.reconstruction import encode_latents, fit_encoder
from pgdl_gan.training.subclasses import draw_subclass_embeddings, fit_clusters
from pgdl_gan.training.trainer import cross_entropy

FLOW = {"base": "flow", "flow": {"widths": [8], "batch_size": 8, "steps": 12, "sampler_steps": 3}}
GAN = {"base": "paper", "gan": TINY_GAN | {"steps": 12, "average_from": 0}}
PROJECTED = {"base": "biggan", "gan": TINY_GAN | {"steps": 12, "d_steps": 1}}
WITHOUT_SUBCLASSES = {"base": "biggan", "gan": PROJECTED["gan"] | {"subclasses": 0}}


@pytest.fixture
def few_statistics_batches(monkeypatch):
    monkeypatch.setattr("pgdl_gan.training.gan.STANDING_STATISTICS_BATCHES", 2)


@pytest.fixture(scope="module")
def trainers():
    """Compiled trainers that tests share, so that each is traced once."""
    return {"paper": create_trainer(GAN), "default": create_trainer(PROJECTED), "flow": create_trainer(FLOW)}


@pytest.mark.parametrize("name", ["paper", "default", "flow"])
def test_a_resumed_run_equals_an_uninterrupted_run(name, trainers, tmp_path):
    trainer = trainers[name]
    uninterrupted = run_to_end(trainer)
    run = restore_run("net", trainer.initial_state, 0, Workspace(tmp_path, 1e9, {}))
    steps = train_with_checkpoints("net", trainer, run, Workspace(tmp_path, 1e9, {}), lambda: 1e9)
    next(steps), next(steps)
    with pytest.raises(KeyboardInterrupt):
        steps.throw(KeyboardInterrupt)
    resumed = restore_run("net", trainer.initial_state, 0, Workspace(tmp_path, 1e9, {}))
    assert 0 < resumed.step < 12
    list(train(trainer, resumed, lambda: 1e9))
    for key, value in uninterrupted.state.items():
        np.testing.assert_allclose(resumed.state[key], value, atol=1e-6, err_msg=key)


@pytest.mark.parametrize(
    ("recipe_request", "shape"),
    [
        (GAN, (42, 64, 1)),
        (PROJECTED, (50, 67, 4)),
        (WITHOUT_SUBCLASSES, (21, 17, 1)),
        (FLOW, (10, 21, 3)),
    ],
)
def test_any_shape_trains_and_samples(recipe_request, shape, few_statistics_batches):
    trainer, rng = create_eager_trainer(recipe_request, shape, classes=200), np.random.default_rng(0)
    trainer.inference_batch = 2
    state = trainer.step(trainer.initial_state(), rng, 0, 0.5)
    samples = trainer.sample(trainer.export_weights(state, rng), np.array([0, 199], "int32"), rng)
    assert samples.shape == (2, *shape) and np.abs(samples).max() <= 1 and samples.std() > 0


@pytest.mark.parametrize("base", ["biggan-ada", "sngan", "sagan"])
def test_the_papers_other_gans_train(base):
    changes = {key: value for key, value in TINY_GAN.items() if key != "embedding"}
    trainer = create_eager_trainer({"base": base, "gan": changes | {"steps": 3}})
    state, start = run_to_end(trainer).state, trainer.initial_state()
    assert (float(state["d.count"]), float(state["g.count"])) == (6, 3)
    assert np.abs(state["g"] - start["g"]).max() > 0
    assert (trainer.g.layer.attention_index is None, trainer.g.layer.embed is None) == (
        base == "sngan",
        "ada" not in base,
    )


def create_xla_backend(dtype):
    """Return a backend that takes the GPU code path: XLA, a resident training set, and fused steps."""
    backend = TensorFlowBackend()
    backend.on_gpu, backend.dtype = True, dtype
    return backend


def get_step_arguments(count):
    return [(np.random.default_rng(step), step, step / 10) for step in range(count)]


@pytest.mark.parametrize(
    ("recipe_request", "name", "shape"), [(PROJECTED, "g", (16, 16, 3)), (FLOW, "flow", (8, 8, 3))]
)
def test_bfloat16_under_xla_gives_finite_state_features_and_samples(recipe_request, name, shape):
    trainer, rng = (
        create_trainer(recipe_request, shape, backend=create_xla_backend("bfloat16")),
        np.random.default_rng(0),
    )
    trainer.start_compilation()
    state = trainer.run_steps(trainer.initial_state(), get_step_arguments(2))
    assert [compilation.exception() for compilation in trainer._compilations] == [None, None]
    assert trainer.fuses_steps and float(state[f"{name}.count"]) == 2 and state[name].dtype == "float32"
    assert np.abs(state[f"{name}.m"]).max() > 0 and all(np.isfinite(value).all() for value in state.values())
    assert np.isfinite(trainer.sample(trainer.export_weights(state, rng), np.zeros(2, "int32"), rng)).all()
    if name == "g":  # ReLU, max pooling and argmin can hide NaN features from the state, so they are checked directly
        images = rng.uniform(-1, 1, (8, *shape)).astype("float32")
        levels, _ = trainer.backend.compile(trainer.d.extract_features)(state, images)
        for actual, expected in zip(levels, trainer.d.extract_features(state, images)[0], strict=True):
            actual, expected = np.float32(actual), np.float32(expected)
            np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max(), equal_nan=False)


def test_fused_steps_equal_separate_steps(monkeypatch):
    monkeypatch.setattr("pgdl_gan.training.trainer.STEPS_PER_CALL", 2)
    fused, separate = create_trainer(GAN, backend=create_xla_backend("float32")), create_eager_trainer(GAN)
    for trainer in (fused, separate):  # XLA and plain graphs have different random generators
        trainer.backend.draw_normal = lambda seed, shape: ops.sin(
            ops.cast(seed[0] % 100, "float32") + np.random.default_rng(0).uniform(0, 7, shape).astype("float32")
        )
    actual, expected = (item.run_steps(item.initial_state(), get_step_arguments(3)) for item in (fused, separate))
    assert (float(actual["g.count"]), float(actual["d.count"])) == (3, 6)
    for key in ("g.m", "d.m"):
        np.testing.assert_allclose(actual[key], expected[key], atol=0.02 * np.abs(expected[key]).max())


@pytest.mark.parametrize(
    "recipe_request",
    [
        {
            "base": "biggan",
            "gan": {"g_widths": [32], "d_widths": [32, 32], "z_chunk": 4, "steps": 900, "batch_size": 64},
        },
        {"base": "flow", "flow": {"widths": [32], "steps": 400, "batch_size": 64}},
    ],
)
def test_a_generator_learns_a_simple_labelled_distribution(recipe_request):
    rng, centres = np.random.default_rng(0), np.array([[-0.5, 0.4], [0.5, 0.0], [0.0, -0.5]])
    labels = np.arange(1500, dtype="int32") % 3
    codes = ((centres[labels] + 0.1 * rng.normal(size=(1500, 2)) + 1) * 32767.5).astype("uint16")[:, None, None]
    trainer = create_trainer(recipe_request, data=(codes, labels))
    weights = trainer.export_weights(run_to_end(trainer).state, rng)
    samples = trainer.sample(weights, labels, np.random.default_rng(1))[:, 0, 0]
    for label, centre in enumerate(centres):
        np.testing.assert_allclose(samples[labels == label].mean(0), centre, atol=0.07)
        np.testing.assert_allclose(samples[labels == label].std(0), 0.1, atol=0.05)
    single = trainer.sample(weights, labels[:1], np.random.default_rng(1))[:, 0, 0]
    np.testing.assert_allclose(single, samples[:1], atol=1e-5, err_msg="a sample depends on its batch")


@pytest.mark.parametrize(("shape", "rank"), [((8, 8, 3), 12), ((40, 70, 1), 12), ((1, 1, 5), 5)])
def test_encoded_training_examples_match_the_prior(shape, rank):
    trainer, rng = create_trainer(PROJECTED, shape), np.random.default_rng(0)
    state, (images, labels) = (
        fit_encoder(trainer.batches, trainer.flips, 12),
        trainer.batches.load_subset(trainer.flips),
    )
    z = np.asarray(encode_latents(state, images, labels, rng.standard_normal((len(labels), 12), "float32")))
    assert state["anchor.free"].sum() == 12 - rank
    np.testing.assert_allclose(z[:, :rank].T @ z[:, :rank] / len(z), np.eye(rank), atol=0.2)
    np.testing.assert_allclose(z.std(0), 1, atol=0.15)


def test_the_reconstruction_loss_alone_covers_the_distribution():
    rng, labels = np.random.default_rng(0), np.arange(1000, dtype="int32") % 2
    x = (0.6 * labels - 0.3)[:, None] + rng.normal(size=(1000, 2)) * [0.2, 0.05]
    gan = {"g_widths": [32], "d_widths": [4], "z_chunk": 2, "steps": 400, "d_rate": 0, "anchor": 1000, "fade": 0}
    gan["batch_size"] = 128
    trainer = create_trainer({"base": "biggan", "gan": gan}, data=(np.uint16((x + 1) * 32767.5)[:, None, None], labels))
    samples = trainer.sample(trainer.export_weights(run_to_end(trainer).state, rng), labels, rng)[:, 0, 0]
    np.testing.assert_allclose(samples[labels == 1].mean(0), 0.3, atol=0.05)
    np.testing.assert_allclose(samples[labels == 1].std(0), [0.2, 0.05], rtol=0.35)


def test_subclasses_separate_modes_and_are_sampled_at_their_frequency():
    rng, labels = np.random.default_rng(0), np.arange(400, dtype="int32") % 2
    is_bright = rng.random(400) < 0.25
    codes = np.uint8(rng.integers(40, size=(400, 8, 8, 3)) + 200 * is_bright[:, None, None, None])
    trainer = create_eager_trainer({"base": "biggan", "gan": TINY_GAN | {"subclasses": 4}}, data=(codes, labels))
    state, batch = trainer.initial_state(), {"codes": codes, "labels": labels, "flip": np.zeros(400, bool)}
    embeddings = np.asarray(trainer._assign_conditions(state, batch))[:, 2:]
    assert np.ptp(embeddings[is_bright, 0]) + np.ptp(embeddings[~is_bright, 0]) < np.ptp(embeddings[:, 0]) / 5
    drawn = np.asarray(draw_subclass_embeddings(state, rng.random(4000, "float32"), np.tile(labels, 10)))
    assert np.mean(drawn[:, 0] * embeddings[is_bright, 0].mean() > 0) == pytest.approx(is_bright.mean(), abs=0.03)


def test_undersized_clusters_are_merged():
    points = np.random.default_rng(0).normal(size=(100, 3))
    points[:2] += 50
    centres, shares = fit_clusters(points, 8)
    assert shares[shares > 0].min() >= 0.08 and shares.sum() == pytest.approx(1) and np.abs(centres).max() < 20
    assert fit_clusters(points[:1], 3)[1].tolist() == [1, 0, 0]


def test_guidance_lowers_the_cross_entropy_unless_images_are_aligned():
    gan = TINY_GAN | {"steps": 60, "guidance": 100, "pose": 0, "anchor": 0, "fade": 0, "d_steps": 1, "g_rate": 0.01}
    trainer = create_trainer({"base": "biggan", "gan": gan | {"supervision_rate": 0}})

    def get_guidance_loss(movable):
        trainer.set_context(trainer.context._replace(movable=movable))
        rng = np.random.default_rng(0)
        state, labels = run_to_end(trainer).state, np.arange(60, dtype="int32") % 3
        outputs = trainer.d.extract_features(state, trainer.sample(trainer.export_weights(state, rng), labels, rng))[1]
        return float(cross_entropy(outputs[:, :3], trainer.one_hot(labels)))

    assert get_guidance_loss(True) < get_guidance_loss(False) - 0.02


def test_the_feature_extractor_is_frozen_and_vectors_do_not_use_it():
    trainer = create_eager_trainer(WITHOUT_SUBCLASSES, (32, 32, 3))
    start = trainer.initial_state()
    state = trainer.step(start, np.random.default_rng(0), 0, 0.5)
    np.testing.assert_array_equal(state["judge"], start["judge"])
    assert np.mean(np.asarray(state["d"]) != start["d"]) > 0.9
    assert "judge" not in create_trainer(PROJECTED, (1, 1, 4)).initial_state()


@pytest.mark.parametrize("movable", [False, True])
def test_stored_weights_record_whether_the_affine_transform_is_enabled(movable, few_statistics_batches):
    rng, labels = np.random.default_rng(0), np.zeros(64, "int32")
    trained, fresh = (
        create_eager_trainer(WITHOUT_SUBCLASSES, (16, 16, 1), movable=value) for value in (movable, not movable)
    )
    weights, noise = trained.export_weights(trained.initial_state(), rng), fresh._draw_sampling_noise(rng, 64)
    transformed, untransformed = (
        fresh._sample(weights, noise | {"grain": grain, "labels": labels})
        for grain in (noise["grain"], fresh.g.layer.remove_affine(noise["grain"]))
    )
    assert np.allclose(transformed, untransformed, atol=1e-5) != movable


def test_a_recipe_augments_all_images_none_or_only_real_ones():
    images, rng = np.ones((4, 8, 8, 3), "float32"), np.random.default_rng(0)
    uniforms = rng.random((4, UNIFORM_COUNT), "float32")
    for overrides, expected in (
        ({}, [True, True]),
        ({"augment": "none"}, [False] * 2),
        ({"augment": "crop", "augment_fakes": False}, [True, False]),
    ):
        trainer = create_eager_trainer({"base": "paper", "gan": TINY_GAN | overrides})
        outputs = (augment(images, uniforms, 1.0) for augment in (trainer.augment_real, trainer.augment_fake))
        assert [not np.allclose(output, images) for output in outputs] == expected


def test_labels_are_faded_in():
    trainer = create_eager_trainer(PROJECTED, (1, 1, 4))

    def uses_labels(progress):
        """Return whether a discriminator update changes one class's embedding differently from another's."""
        state = trainer.step(trainer.initial_state(), np.random.default_rng(0), 1, progress)
        return np.ptp(np.reshape(state["d.m"][-3 * 8 :], (3, 8)), axis=0).max() > 1e-5

    assert not uses_labels(0) and uses_labels(0.3)


def test_running_out_of_memory_halves_the_batch(monkeypatch, capsys):
    import tensorflow as tf

    trainer = create_trainer(FLOW)
    step = trainer.step

    def step_or_raise(*arguments):
        if trainer.batch_size > 2:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return step(*arguments)

    monkeypatch.setattr(trainer, "step", step_or_raise)
    assert run_to_end(trainer).step == 12 and "batch_size=2" in capsys.readouterr().err


def test_output_patches_are_initially_constant(few_statistics_batches):
    trainer, rng = (
        create_eager_trainer(PROJECTED | {"gan": PROJECTED["gan"] | {"patch": 3}}, (70, 100, 3)),
        np.random.default_rng(0),
    )
    samples = trainer.sample(trainer.export_weights(trainer.initial_state(), rng), np.zeros(2, "int32"), rng)
    assert samples.shape == (2, 70, 100, 3) and samples.std() > 0
    np.testing.assert_array_equal(samples[:, 0, 0], samples[:, 2, 2])


def test_the_weight_average_tracks_a_short_run_and_gets_standing_statistics(trainers):
    trainer = trainers["paper"]
    state, start = run_to_end(trainer).state, trainer.initial_state()
    assert np.linalg.norm(state["g.average"] - state["g"]) < 0.3 * np.linalg.norm(start["g"] - state["g"])
    weights = trainer.export_weights(state | {"g.buffers": start["g.buffers"] * 50}, np.random.default_rng(0))
    np.testing.assert_array_equal(weights["g"], state["g.average"])
    assert np.abs(weights["g.buffers"]).max() < 10


def test_a_non_finite_step_is_rolled_back_and_repeated_ones_raise(trainers, monkeypatch):
    trainer = trainers["flow"]
    step, nan_steps = trainer.step, {3}

    def step_with_nan(state, rng, number, progress):
        state = step(state, rng, number, progress)
        if number in nan_steps:
            nan_steps.discard(3)
            return state | {"flow": state["flow"] * np.nan}
        return state

    monkeypatch.setattr(trainer, "step", step_with_nan)
    run = run_to_end(trainer)
    assert (run.step, run.rollbacks) == (12, 1) and np.isfinite(run.state["flow"]).all()
    nan_steps.add(5)
    with pytest.raises(PgdlError, match="non-finite"):
        run_to_end(trainer)


def test_training_stops_at_the_time_limit():
    trainer = create_trainer({"base": "flow", "flow": FLOW["flow"] | {"steps": 10**7, "epochs": 0}})
    run, end = Run(trainer.initial_state(), 0), time.monotonic() + 2
    list(train(trainer, run, lambda: end - time.monotonic()))
    assert run.progress == 1 and 0 < run.step < 10**7


def test_jax_and_tensorflow_give_the_same_updates_and_samples(tmp_path):
    code = "import sys; sys.modules['tensorflow'] = None; import learners; learners.run_on_jax(sys.argv[1])"
    stdout, _ = run_python("-c", code, tmp_path, KERAS_BACKEND="jax")
    actual = archive.load(tmp_path / "update.npz")[1]
    expected = run_one_step(create_eager_backend(), actual)
    for key in [
        "paper.g.m",
        "paper.d.m",
        "paper.g.buffers",
        "paper.d.buffers",
        "default.g.m",
        "default.d.m",
        "flow.flow.m",
    ]:
        assert np.abs(expected[key]).max() > 0
        np.testing.assert_allclose(actual[key], expected[key], atol=2e-3 * np.abs(expected[key]).max(), err_msg=key)
    assert expected["samples"].std() > 0.01
    np.testing.assert_allclose(actual["samples"], expected["samples"], atol=1e-4)
    assert 0.7 < float(stdout) <= 1
