import shutil
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import QUICK, assert_fails, create_linear_model, make_blobs, read_json, run_cli
from test_tasks import assert_accuracies_match

from pgdl_gan import PgdlError, predict_accuracy
from pgdl_gan.data.datasets import read_training_examples
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.tasks.layout import find_tasks
from pgdl_gan.tasks.zoo.grid import read_grid
from pgdl_gan.tasks.zoo.objective import TrainingObjective

X, Y = make_blobs(120)


def test_every_family_fits_loads_back_and_resumes(tmp_path):
    np.savez(tmp_path / "d.npz", images=X, labels=Y)
    grid = tmp_path / "four.yaml"
    grid.write_text(
        "family: [vgg, nin, allconv, resnet, densenet, mobilenet, shufflenet, pnasnet]\n"
        "learning_rate: 0.01\nbatch_norm: true\ndepth: 1\nbatch_size: 16\npixels: standardized\n"
    )
    command = "zoo", tmp_path / "d.npz", grid, "--out", tmp_path / "out"
    assert run_cli(*command).exit_code == 0
    (task,) = find_tasks(tmp_path / "out")
    assert min(entry["metrics"]["train_acc"] for entry in read_json(task.ground_truth_path).values()) >= 0.99
    assert_accuracies_match(task)
    shutil.rmtree(task.directory / "model_1")
    again = run_cli(*command).stderr
    assert "model_1 (2 of 8)" in again and "model_0" not in again
    grid.write_text("family: [vgg]\n")
    assert_fails(run_cli(*command), "another dataset or grid")


def test_checkpoints_along_a_run_of_sgd_are_models(tmp_path, monkeypatch):
    np.savez(tmp_path / "d.npz", images=X, labels=Y)
    grid = "optimizer: sgd\nlearning_rate: 0.03\nschedule: cosine\nepoch: [30, 1]\nmax_epochs: 30"
    (tmp_path / "g.yaml").write_text(grid + "\ndepth: 1\nbatch_size: 16\npixels: standardized")
    assert run_cli("zoo", tmp_path / "d.npz", tmp_path / "g.yaml", "--out", tmp_path / "out").exit_code == 0
    (task,) = find_tasks(tmp_path / "out")
    late, early = (entry["metrics"] for entry in read_json(task.ground_truth_path).values())
    assert (late["epochs"], early["epochs"]) == (30, 1) and early["train_acc"] < 0.9 < late["train_acc"]
    assert len({(directory / "weights_init.hdf5").read_bytes() for directory in task.list_model_directories()}) == 1
    assert_accuracies_match(task)


def test_a_tfds_dataset_serves_the_zoo_and_predict_accuracy(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))  # read on import
    import tensorflow_datasets as tfds

    images = (X * 20).clip(0, 255).astype("uint8")
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(shape=(8, 8, 1)), "label": tfds.features.ClassLabel(num_classes=4)}
    )
    splits = {
        name: [(i, {"image": images[i], "label": Y[i]}) for i in rows]
        for name, rows in (("train", range(100)), ("test", range(100, 120)))
    }
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    tfds.dataset_builders.store_as_tfds_dataset(
        "blobs_local",
        "1.0.0",
        features,
        splits,
        data_dir=tmp_path / "tfds",
        disable_shuffling=True,
    )
    assert (
        read_training_examples("tfds:blobs_local:1.0.0:train[:50]").fingerprint
        == read_once((images[:50], Y[:50])).fingerprint
    )
    (tmp_path / "one.json").write_text('{"width": [8], "depth": 1, "augment": true, "max_epochs": 3}')
    assert run_cli("zoo", "blobs_local:1.0.0", tmp_path / "one.json", "--out", tmp_path / "out").exit_code == 0
    assert_accuracies_match(*find_tasks(tmp_path / "out"))
    model, split = create_linear_model(X, Y), tfds.load("blobs_local", split="train")
    by_name, by_object = (
        predict_accuracy(lambda x: model(x / 20), dataset, recipe=QUICK) for dataset in ("tfds:blobs_local", split)
    )
    assert by_name == by_object and by_name.training_accuracy > 0.9


def test_grid_files_as_people_type_them(tmp_path):
    (tmp_path / "a.yaml").write_bytes("\ufeffFamily: [VGG, nin]\r\nweight_decay: [0, 1e-3]\r\nwidth: 8.0\r\n".encode())
    assert read_grid(tmp_path / "a.yaml").axes == {"family": ["vgg", "nin"], "weight_decay": [0.0, 0.001], "width": [8]}
    for text, message in (
        ("width: [8]\nwidth: [9]", "twice"),
        ("widht: [8]", "widht"),
        ("width: 8, 16", "whole number"),
        ("dropout: [0,5]", "from 0 to 0.95"),
        ("width: [8, 8]", "only once"),
        ("width: !!python/name:os.getcwd", "not valid YAML"),
    ):
        (tmp_path / "a.yaml").write_text(text)
        with pytest.raises(PgdlError, match=message):
            read_grid(tmp_path / "a.yaml")


@pytest.mark.parametrize("name", ["color_jitter", "randaugment"])
def test_color_augmentations_keep_the_images_in_their_value_range(name):
    """These run eagerly, because Keras takes half a minute to trace RandAugment."""
    images, labels = make_blobs(16, shape=(8, 8, 3))
    classifier = mock.Mock(output_shape=(None, 4), return_value=np.zeros((16, 4), "float32"))
    point = SimpleNamespace(augmentation_names=[name], label_smoothing=0.0, weight_decay=0)
    keras.utils.set_random_seed(0)
    TrainingObjective(classifier, point, (float(images.min()), float(images.max()))).call((images, labels))
    augmented = np.asarray(classifier.call_args.args[0])
    assert images.min() - 1e-4 <= augmented.min() and augmented.max() <= images.max() + 1e-4
    assert np.abs(augmented - images).mean() > 0.01 and augmented.std() > 0.3 * images.std()


def test_augmentations_and_label_smoothing_train_and_unknown_ones_are_refused(tmp_path):
    images, labels = make_blobs(96, shape=(8, 8, 3))
    np.savez(tmp_path / "d.npz", images=images, labels=labels)
    grid = "family: mlp\ndepth: 1\nbatch_size: 19\nlabel_smoothing: 0.1\nmax_epochs: 20\npixels: standardized\n"
    command = "zoo", tmp_path / "d.npz", tmp_path / "g.yaml", "--out", tmp_path / "out"
    (tmp_path / "g.yaml").write_text(grid + "augmentation: rotate")
    assert_fails(run_cli(*command), "'rotate'", "cutmix")
    (tmp_path / "g.yaml").write_text(grid + "augmentation: [flip+mixup+cutmix, crop]")
    assert run_cli(*command).exit_code == 0
    (task,) = find_tasks(tmp_path / "out")
    accuracies = [entry["metrics"]["train_acc"] for entry in read_json(task.ground_truth_path).values()]
    assert accuracies[0] > 0.9 and 0.5 < accuracies[1] < accuracies[0]
