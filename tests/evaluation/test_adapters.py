"""The model adapters and `rank`. Most models here are one linear classifier in different frameworks."""

import json
import os
import re
import subprocess
import sys
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    QUICK,
    assert_fails,
    compute_accuracy,
    create_linear_model,
    create_linear_weights,
    make_blobs,
    run_cli,
)
from model_helpers import compute_training_accuracy, prepare_model
from PIL import Image

from pgdl_gan import PgdlError, predict_accuracy, rank

X, Y = make_blobs(400)


def create_keras_model(noise=1.0, library=keras):
    model = library.Sequential([library.Input(X.shape[1:]), library.layers.Flatten(), library.layers.Dense(4)])
    model.set_weights(create_linear_weights(X, Y, noise))
    return model


def write_onnx(path, batch_size="n"):
    """Write the linear classifier with a channels-first input, as PyTorch exports it."""
    import onnx
    from onnx import helper, numpy_helper

    nodes = helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("Gemm", ["flat", "w", "b"], ["y"])
    value_infos = (
        [helper.make_tensor_value_info(name, 1, shape)]
        for name, shape in (("x", [batch_size, 1, 8, 8]), ("y", [batch_size, 4]))
    )
    weights = map(numpy_helper.from_array, create_linear_weights(X, Y, 1), "wb")
    graph = helper.make_graph(nodes, "linear", *value_infos, weights)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)


def test_rank_loads_every_file_format_and_marks_ties(cached_task, tmp_path, no_training):
    import tf_keras

    directory = tmp_path / "models"
    directory.mkdir()
    np.savez(tmp_path / "d.npz", images=X, labels=Y)
    create_keras_model().save(directory / "=new.keras")
    create_keras_model(4).save(directory / "poor.keras")
    with warnings.catch_warnings(action="ignore"):
        create_keras_model(library=tf_keras).save(directory / "old.h5")
    create_keras_model().export(directory / "saved", verbose=False)
    write_onnx(directory / "open.onnx")
    write_onnx(directory / "fixed.onnx", 3)
    (directory / "broken.keras").write_text("junk")
    result = run_cli("rank", tmp_path / "d.npz", directory, "--out", tmp_path / "out")
    assert_fails(result, "broken: Cannot load")
    table = pd.read_csv(tmp_path / "out/ranking.csv")
    assert list(table)[:6] == ["model", "accuracy", "low", "high", "training_accuracy", "verdict"]
    assert set(table.model[:5]) == {"'=new", "old", "saved", "open", "fixed"} and np.ptp(table.accuracy[:5]) < 1e-4
    assert table.tied_with_best.tolist() == [True] * 5 + [False]
    assert re.search(r"tied with it: (\S+, ){3}\S+\.", result.stdout)
    assert b"poor" in (tmp_path / "out/figures/d.npz.ranking.svg").read_bytes()
    (directory / "weights.pt").write_text("junk")
    assert_fails(run_cli("rank", tmp_path / "d.npz", directory / "weights.pt", "--out", tmp_path / "out"), "pickle")
    (tmp_path / "known.json").write_text(json.dumps({"poor": 0.5, "old": 0.8}))
    files = directory / "poor.keras", directory / "old.h5"
    result = run_cli(
        "rank", tmp_path / "d.npz", *files, "--out", tmp_path / "out", "--test-accuracy", tmp_path / "known.json"
    )
    assert "Test accuracy" in result.stdout and (tmp_path / "out/figures/d.npz.truth.pdf").exists()


def test_a_torch_module_is_evaluated_in_eval_mode_and_restored(cached_task, no_training):
    import torch

    first, last = torch.nn.Conv2d(1, 1, 1), torch.nn.Linear(64, 4)
    model = torch.nn.Sequential(first, torch.nn.Dropout(0.5), torch.nn.Flatten(), last).double()
    kernel, bias = create_linear_weights(X, Y, 1)
    for parameter, value in ((first.weight, 1), (first.bias, 0), (last.weight, kernel.T), (last.bias, bias)):
        parameter.data[:] = torch.tensor(value)
    last.eval()
    table = rank({"torch": model, "plain": create_linear_model(X, Y, 1)}, (X, Y))
    assert np.ptp(table.accuracy) < 1e-4 and table.tied_with_best.all()
    assert model.training and model[1].training and not last.training


def test_a_hugging_face_classifier_declares_its_image_size_and_class_order():
    import torch
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label={0: "dog", 1: "cat"}, **sizes)
    model, x = transformers.ViTForImageClassification(config), X[:20]
    prepared = prepare_model(model, (x, np.array(["cat", "dog"] * 10)))
    images = prepared.dataset.examples.get_inputs(slice(5))
    expected = model.eval()(pixel_values=torch.tensor(images).permute(0, 3, 1, 2)).logits.detach().numpy()
    assert images.shape == (5, 16, 16, 3)
    np.testing.assert_allclose(prepared(images), expected[:, ::-1], atol=1e-5)


def test_a_scikit_learn_pipeline_gets_the_tables_own_columns(tmp_path):
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.svm import SVC

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(size=200), "colour": rng.choice(["red", "blue", "green"], 200)})
    labels = np.where(table["size"] + (table["colour"] == "red") + rng.normal(size=200) > 0, "yes", "no")
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough"), SVC())
    table.assign(kind=labels).to_csv(tmp_path / "t.csv", index=False)
    estimate = predict_accuracy(model.fit(table, labels), tmp_path / "t.csv", label="kind", recipe=QUICK)
    assert estimate.training_accuracy == model.score(table, labels) == compute_training_accuracy(model, (table, labels))


def test_named_inputs_and_outputs_are_matched():
    flat, expected = X.reshape(400, -1), compute_accuracy(create_linear_model(X, Y, 1), X, Y)
    inputs = {name: keras.Input((size,), name=name) for name, size in (("top", 24), ("bottom", 40))}
    joined, dense = keras.layers.Concatenate()([inputs["top"], inputs["bottom"]]), keras.layers.Dense(4)
    model = keras.Model(inputs, {"features": joined, "scores": dense(joined)})
    dense.set_weights(create_linear_weights(X, Y, 1))
    data = {"bottom": flat[:, 24:], "top": flat[:, :24]}, Y
    assert compute_training_accuracy(model, data, output="scores") == expected
    with pytest.raises(PgdlError, match="class scores: features, scores"):
        compute_training_accuracy(model, data)
    image = keras.Input(X.shape[1:], name="image")
    assert (
        compute_training_accuracy(keras.Model({"image": image}, [image, create_keras_model()(image)]), (X, Y), output=1)
        == expected
    )


@pytest.fixture
def image_task(tmp_path):
    """A model for 8x8 RGB inputs in [-1, 1] with permuted classes, and a directory of 32x32 grayscale files."""
    pixels = (X * 20 + 28).clip(0, 255).astype("uint8")
    for index, (image, label) in enumerate(zip(pixels, Y, strict=True)):
        (tmp_path / "abcd"[label]).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0].repeat(4, 0).repeat(4, 1)).save(tmp_path / "abcd"[label] / f"{index}.png")
    layers = keras.layers.Rescaling(127.5 / 20, 99.5 / 20), keras.layers.Conv2D(1, 1), keras.layers.Flatten()
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Dense(3)])
    kernel, bias = create_linear_weights(X, Y, 0)
    model.set_weights([np.full((1, 1, 3, 1), 1 / 3), np.zeros(1), kernel[:, [3, 0, 1]], bias[[3, 0, 1]]])
    return model, tmp_path


def test_images_fit_the_model_and_a_wrong_range_or_class_order_is_diagnosed(image_task):
    options = {"normalize": "signed", "classes": list("dab")}
    assert compute_training_accuracy(*image_task, **options) == pytest.approx(
        compute_accuracy(create_linear_model(X, Y), X, Y), abs=0.01
    )
    assert compute_training_accuracy(*image_task, **options | {"normalize": "0.5/0.5"}) == compute_training_accuracy(
        *image_task, **options
    )
    for missing, message in (
        ("normalize", "another range of pixels: try normalize="),
        ("classes", "class 'a' the index 1"),
    ):
        with pytest.raises(PgdlError, match=message):
            compute_training_accuracy(*image_task, **options | {missing: None})
    with pytest.raises(PgdlError, match="has the class 'd'"):
        compute_training_accuracy(*image_task, classes=list("abc"))


def test_a_keras_model_with_a_uint8_input_gets_rounded_pixels():
    images = (X * 20 + 28).clip(0, 255).astype("uint8")
    inputs = keras.Input(X.shape[1:], dtype="uint8")
    model = keras.Model(inputs, create_keras_model()(keras.layers.Rescaling(1 / 20, -1.4)(inputs)))
    np.testing.assert_allclose(prepare_model(model, (images, Y))(images - np.float32(0.3)), model(images), atol=1e-4)


def test_a_keras_model_on_the_torch_backend_is_estimated():
    script = """
import json, sys, keras, numpy as np, pgdl_gan
y = np.arange(200) % 2
x = (np.random.default_rng(0).normal(size=(200, 8, 8, 1)) + y[:, None, None, None] - 0.5).astype("float32")
model = keras.Sequential([keras.Input((10, 10, 1)), keras.layers.GlobalAveragePooling2D()])
estimate = pgdl_gan.predict_accuracy(model, (x, 2 * y - 1), recipe=json.loads(sys.argv[1]))
print(keras.backend.backend(), estimate.training_accuracy)
"""
    command, environment = [sys.executable, "-c", script, json.dumps(QUICK)], os.environ | {"KERAS_BACKEND": "torch"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "torch 1.0\n", result.stderr
