"""PyTorch samplers, Hugging Face datasets and TFDS file formats."""

import numpy as np
import pytest
import torch
from model_helpers import compute_training_accuracy
from PIL import Image
from torch.utils import data

from pgdl_gan import PgdlError
from pgdl_gan.data.datasets import DatasetOptions, read_dataset

Y = np.arange(24) % 3
IMAGES = (np.eye(3)[Y, None, None] * np.random.default_rng(0).choice([120, 250], (24, 4, 4, 1))).astype("uint8")
"""The class of each image is its only nonzero channel."""
NAMES = ["red", "green", "blue"]


def get_fingerprint(source, label=None):
    return read_dataset(source, DatasetOptions(label=label)).examples.fingerprint


class RandomBatches:
    def __iter__(self):
        return (np.random.default_rng().integers(24, size=4).tolist() for _ in range(3))


def test_a_loader_yields_each_example_that_it_can_draw_once():
    dataset, weights = data.TensorDataset(torch.tensor(IMAGES), torch.tensor(Y)), np.where(Y == 0, 20.0, 1.0)
    for options in (
        {"sampler": data.WeightedRandomSampler(weights, 10)},
        {"batch_sampler": data.BatchSampler(data.WeightedRandomSampler(weights, 50), 7, drop_last=True)},
        {"sampler": data.RandomSampler(dataset, replacement=True)},
        {"sampler": data.DistributedSampler(dataset, 2, 0)},
        {"batch_sampler": RandomBatches()},
    ):
        assert get_fingerprint(data.DataLoader(dataset, **options)) == get_fingerprint((IMAGES, Y))
    for sampler in (data.SubsetRandomSampler(range(10)), range(10), data.WeightedRandomSampler([1] * 10 + [0] * 14, 5)):
        loader = data.DataLoader(dataset, 4, sampler=sampler, drop_last=True)
        assert get_fingerprint(loader) == get_fingerprint((IMAGES[:10], Y[:10]))


def test_pil_images_of_mixed_modes_are_read_as_rgb():
    images = [Image.fromarray(image) for image in IMAGES]
    mixed = [
        images[0].convert("L"),
        images[1].quantize(method=Image.Quantize.MAXCOVERAGE),
        images[2].convert("RGBA"),
        images[3].convert("CMYK"),
    ]
    expected = np.concatenate([[np.asarray(mixed[0].convert("RGB"))], IMAGES[1:]])
    assert get_fingerprint((mixed + images[4:], Y)) == get_fingerprint((expected, Y))


@pytest.fixture(scope="module")
def hugging_face_images():
    datasets = pytest.importorskip("datasets")
    images = [
        Image.fromarray(image).quantize(method=Image.Quantize.MAXCOVERAGE) if index % 2 else Image.fromarray(image)
        for index, image in enumerate(IMAGES)
    ]
    columns = {"img": images, "fine_label": Y, "coarse_label": Y // 2}
    features = {
        "img": datasets.Image(),
        "fine_label": datasets.ClassLabel(names=NAMES),
        "coarse_label": datasets.ClassLabel(2),
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_hugging_face_splits_formats_and_label_columns(hugging_face_images):
    import datasets

    def add_pixel_values(batch):
        return batch | {
            "pixel_values": [torch.tensor(np.asarray(image.convert("RGB")) / 255) for image in batch["img"]]
        }

    split, expected = hugging_face_images, get_fingerprint((IMAGES, Y))
    for source in (
        split,
        split.with_format("numpy"),
        split.with_format("torch"),
        split.to_iterable_dataset(),
        datasets.DatasetDict(test=split.take(5), train=split),
    ):
        assert get_fingerprint(source, "fine_label") == expected
    assert get_fingerprint(split.remove_columns("coarse_label")) == expected
    assert get_fingerprint(split, "coarse_label") == get_fingerprint((IMAGES, Y // 2))
    for source in (split.with_transform(add_pixel_values), split.map(add_pixel_values, batched=True)):
        assert get_fingerprint(source, "fine_label") == get_fingerprint((IMAGES / 255, Y))
    with pytest.raises(PgdlError, match=r"Set `label`.*fine_label, coarse_label"):
        read_dataset(split)
    table = datasets.Dataset.from_dict({"size": Y + 0.1, "unit": ["m²", "µg"] * 12, "label": Y})
    assert get_fingerprint(table) == get_fingerprint(table.to_pandas())


def test_class_label_names_are_matched_to_id2label(hugging_face_images):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 4, bias=False), torch.nn.Flatten()).requires_grad_(False)
    model[0].weight[:] = torch.eye(3)[[2, 0, 1], :, None, None]
    model.config = type("Config", (), {"id2label": {0: "Blue", 1: "Red", 2: "Green"}})
    assert compute_training_accuracy(model, hugging_face_images, label="fine_label") == 1


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_tfds_file_formats_and_label_features(file_format, tmp_path):
    import tensorflow_datasets as tfds

    label = tfds.features.ClassLabel(names=NAMES)
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(shape=(4, 4, 3)), "label": label, "other": label}
    )
    examples = [(index, {"image": IMAGES[index], "label": Y[index], "other": Y[index] // 2}) for index in range(24)]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "colors", "1.0.0", features, {"train": examples}, data_dir=str(tmp_path), file_format=file_format
    )
    assert read_dataset(builder.data_dir).class_names == NAMES
    assert get_fingerprint(builder.data_dir) == get_fingerprint((IMAGES, Y))
    assert get_fingerprint(builder.data_dir, "other") == get_fingerprint((IMAGES, Y // 2))
