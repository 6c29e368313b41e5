"""Model files of every supported format, and the refusal of those that can run code."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from model_helpers import compute_training_accuracy, prepare_model

from pgdl_gan import PgdlError
from pgdl_gan.evaluation.model_files import find_models, load_model_file

X = np.random.default_rng(0).normal(size=(21, 8, 8, 3)).astype("float32")
Y = np.arange(21) % 3

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same_scores(path, model):
    prepared = prepare_model(path, (X, Y))
    np.testing.assert_allclose(prepared(X), model(X, training=False), atol=1e-4)


def test_keras_2_files_with_layers_that_keras_3_rejects(tmp_path):
    layers, inputs = tf_keras.layers, tf_keras.Input(X.shape[1:])
    hidden = layers.RandomFlip()(inputs) / 2 - 1
    for layer in (
        layers.DepthwiseConv2D(3, name="block/depthwise"),
        layers.SeparableConv2D(4, 3, activation="hard_sigmoid", kernel_regularizer="l2"),
        layers.Conv2DTranspose(4, 2, activation=tf.nn.gelu),
        tf_keras.Sequential([layers.BatchNormalization(), layers.LeakyReLU(), layers.Reshape((-1, 4))]),
        layers.LSTM(4),
    ):
        hidden = layer(hidden)
    model = tf_keras.Model(inputs, layers.Dense(3)(tf.nn.relu(hidden)[:, :3]))
    model.compile("adam", "mse")
    for name in ("model.h5", "model.keras"):
        model.save(tmp_path / name)
        assert_same_scores(tmp_path / name, model)
    assert_same_scores((tmp_path / "model.h5").rename(tmp_path / "hdf5.keras"), model)


def test_an_unzipped_keras_3_directory_and_a_saved_model_with_a_fixed_batch_size(tmp_path):
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Flatten(), keras.layers.Dense(3)])
    model.save(tmp_path / "unzipped", zipped=False)
    model.export(tmp_path / "fixed", input_signature=[tf.TensorSpec((4, *X.shape[1:]))], verbose=False)
    paths = find_models([tmp_path])
    assert list(paths) == ["fixed", "unzipped"]
    for path in paths.values():
        assert_same_scores(path, model)


def test_saved_models_of_keras_2_and_tensorflow_1_are_accepted(tmp_path):
    layers = tf_keras.layers
    model = tf_keras.Sequential([tf_keras.Input(X.shape[1:]), layers.Dropout(0.5), layers.Flatten(), layers.Dense(3)])
    model.save(tmp_path / "keras2")
    assert_same_scores(tmp_path / "keras2", model)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = tf.compat.v1.placeholder(tf.float32, (None, 3))
        outputs = inputs * tf.compat.v1.get_variable("scale", initializer=[2.0] * 3)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "v1"), {"x": inputs}, {"scores": outputs})
    assert compute_training_accuracy(tmp_path / "v1", (X[:, 0, 0], X[:, 0, 0].argmax(1))) == 1


@pytest.mark.parametrize(
    "access_file",
    [
        lambda path: tf.io.write_file(path, "text"),
        lambda path: tf.print("text", output_stream=f"file://{path}"),
        lambda path: tf.raw_ops.SaveV2(prefix=path, tensor_names=["x"], shape_and_slices=[""], tensors=[1.0]),
        lambda path: tf.io.read_file(path),
    ],
)
def test_a_saved_model_that_accesses_files_is_refused_before_it_runs(access_file, tmp_path):
    @tf.function(input_signature=[tf.TensorSpec((None, 3))], autograph=False)
    def serve(x):
        tf.function(lambda: [access_file(str(tmp_path / "written")), x][1], autograph=False)()
        return x

    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), signatures=serve)
    with pytest.raises(PgdlError, match=r"has the op (WriteFile|PrintV2|SaveV2|ReadFile), which can access files"):
        load_model_file(tmp_path / "model")
    assert not list(tmp_path.glob("written*"))


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_layer_is_refused(library, name, tmp_path):
    library.Sequential([library.Input((3,)), library.layers.Lambda(lambda x: x)]).save(tmp_path / name)
    with pytest.raises(PgdlError, match=r"^[^\n]*Lambda[^\n]*$"):
        load_model_file(tmp_path / name)


def test_a_keras_2_file_cannot_name_other_functions(tmp_path):
    inputs = tf_keras.Input((3,))
    tf_keras.Model(inputs, tf.math.abs(inputs)).save(tmp_path / "model.keras")
    for old, new in ((b'"math.abs"', b'"io.write_file"'), (b'"keras.layers"', b'"subprocess"')):
        with (
            zipfile.ZipFile(tmp_path / "model.keras") as source,
            zipfile.ZipFile(tmp_path / "edited.keras", "w") as target,
        ):
            for name in source.namelist():
                target.writestr(name, source.read(name).replace(old, new))
        with pytest.raises(PgdlError, match="is refused because it has"):
            load_model_file(tmp_path / "edited.keras")
