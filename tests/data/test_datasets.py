"""The readers for image directories, framework datasets and CSV files."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import make_blobs
from PIL import Image

from pgdl_gan import PgdlError
from pgdl_gan.data.datasets import DatasetOptions, read_dataset, read_split, read_training_examples
from pgdl_gan.data.images import ResizeOptions
from pgdl_gan.portable.data.readers import read_once

X, Y = make_blobs(40)
NAMES = np.array(["ant", "bee", "cat", "dog"])
RNG = np.random.default_rng(0)


def save_image(path, size=(9, 9), channels=3, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = RNG.integers(256, size=(*size, channels), dtype="uint8")
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(path, **options)


@pytest.mark.parametrize(("mode", "channels"), [("rgb", 3), ("grayscale", 1)])
def test_an_image_directory_matches_the_keras_loader(tmp_path, mode, channels):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "cat/a.jpg", (30, 20), exif=exif)
    save_image(tmp_path / "cat/more/b.PNG", (12, 40), 4)
    save_image(tmp_path / "Dog/images/c.jpeg", channels=1)
    Image.fromarray(RNG.integers(2**16, size=(16, 16), dtype="uint16")).save(tmp_path / "Dog/deep.png")
    expected = keras.utils.image_dataset_from_directory(tmp_path, image_size=(10, 14), color_mode=mode, verbose=False)
    (tmp_path / "cat/._a.jpg").write_text("junk")
    dataset = read_dataset(tmp_path, DatasetOptions(ResizeOptions((10, 14), channels)))
    assert (
        dataset.examples.fingerprint == read_once(expected).fingerprint and dataset.class_names == expected.class_names
    )


def test_all_image_formats_share_one_range_and_mixed_sizes_are_refused(tmp_path):
    for name, mode in (
        ("a/1.jfif", "RGB"),
        ("a/2.ppm", "RGB"),
        ("b/3.tif", "I;16"),
        ("b/4.png", "I;16"),
        ("b/5.gif", "L"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (6, 6), 65535 if "I" in mode else "white").save(tmp_path / name)
    examples = read_training_examples(tmp_path)
    assert examples.shape == (6, 6, 3) and len(examples) == 5 and (examples.get_inputs(slice(5)) == 255).all()
    save_image(tmp_path / "b/6.png")
    with pytest.raises(PgdlError, match=r"6\.png is \(9, 9\)"):
        read_training_examples(tmp_path)


def test_splits_are_found_in_a_wrapper_directory_and_share_their_channels(tmp_path):
    for name in ("Train/a/1.png", "Train/train/2.png", "val/a/3.png"):
        save_image(tmp_path / "unpacked" / name, channels=1)
    save_image(tmp_path / "unpacked/val/train/4.png")
    train, test = (read_split(tmp_path, split, DatasetOptions()) for split in ("train", "test"))
    assert train.class_names == ["a", "train"] and train.examples.shape == test.examples.shape == (9, 9, 3)
    assert read_dataset(tmp_path / "unpacked/Train").class_names == ["a", "train"]


def test_small_files_decode_in_chunks_as_they_do_alone(tmp_path):
    for index in range(12):
        save_image(
            tmp_path / f"{index % 2}/{index}.{'jpg' if index % 3 else 'png'}", (8 + index // 8, 9), 1 + index % 2 * 2
        )
    expected = keras.utils.image_dataset_from_directory(tmp_path, image_size=(6, 6), verbose=False)
    options = DatasetOptions(ResizeOptions((6, 6)))
    assert read_training_examples(tmp_path, options).fingerprint == read_once(expected).fingerprint
    (tmp_path / "1/3.png").write_bytes((tmp_path / "1/3.png").read_bytes()[:60])
    with pytest.raises(PgdlError, match=r"Cannot read the image .*3\.png"):
        read_training_examples(tmp_path, options)


def test_the_tiny_imagenet_layout_is_read(tmp_path):
    for name in ("train/n01/images/a", "train/n02/images/b", "val/images/val_0", "test/images/test_0"):
        save_image(tmp_path / f"{name}.JPEG")
    (tmp_path / "train/n01/n01_boxes.txt").touch()
    (tmp_path / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t8\t8\n")
    assert len(read_training_examples(tmp_path)) == 2 and read_split(
        tmp_path, "test", DatasetOptions()
    ).examples.labels.tolist() == [1]


class BatchDataset(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return tuple(array[8 * index : 8 * index + 8] for array in (X, np.eye(4)[Y], np.ones(40)))


def test_the_datasets_of_all_frameworks_have_one_fingerprint():
    import torch
    from tf_keras.preprocessing.image import ImageDataGenerator

    tensors, from_slices = (
        torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)),
        tf.data.Dataset.from_tensor_slices,
    )
    sources = [
        tensors,
        torch.utils.data.DataLoader(tensors, 7, shuffle=True, drop_last=True),
        (torch.tensor(X), torch.tensor(Y)),
        BatchDataset(),
        ImageDataGenerator().flow(X, Y, batch_size=7),
        (X, Y, np.ones(40)),
        from_slices((X, Y, np.ones(40))).batch(7),
        ({"pixels": X}, Y),
        from_slices(({"pixels": X}, {"class": Y})).batch(7),
        list(zip(X, Y, strict=True)),
        (list(X), list(Y)),
    ]
    assert [read_dataset(source).examples.fingerprint for source in sources] == [read_once((X, Y)).fingerprint] * len(
        sources
    )


def test_text_labels_are_numbered_alphabetically():
    for source in ((X, NAMES[Y]), tf.data.Dataset.from_tensor_slices((X, NAMES[Y])).batch(3)):
        dataset = read_dataset(source)
        assert dataset.class_names == ["ant", "bee", "dog"]
        assert dataset.examples.fingerprint == read_once((X, Y.clip(0, 2))).fingerprint


def test_images_of_mixed_sizes_need_a_size():
    images = [np.full((5 + i % 3, 8, 3), i, "uint8") for i in range(9)]
    spec = tf.TensorSpec((None, 8, 3), tf.uint8), tf.TensorSpec((), tf.int32)
    stream = tf.data.Dataset.from_generator(lambda: zip(images, range(9), strict=True), output_signature=spec)
    for source in ((images, np.arange(9)), stream):
        examples = read_dataset(source, DatasetOptions(ResizeOptions((4, 4)))).examples
        np.testing.assert_array_equal(examples.get_inputs(slice(9))[:, 0, 0, 0], examples.labels)
    with pytest.raises(PgdlError, match="one size"):
        read_dataset((images, np.arange(9)))


CLEAN_CSV = "size,colour,label\n1.5,red,b\n2,NA,a\n-3.25,red,a\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        "Measurements, May\n\n" + CLEAN_CSV.replace(",", "\t") + "\t\t\n",
        CLEAN_CSV.replace("-", "\u2212"),
        CLEAN_CSV.replace(",", " , ").replace("label", "Label"),
        ",size,colour,label\n0,1.5,red,b\n1,2,NA,a\n2,-3.25,red,a\n",
    ],
)
def test_csv_dialects_have_one_fingerprint(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    dataset = read_dataset(tmp_path / "t.csv")
    frame = pd.DataFrame({"size": [1.5, 2, -3.25], "colour": ["red", "NA", "red"], "label": list("baa")})
    expected = read_once((np.array([[1.5, 0, 1], [2, 1, 0], [-3.25, 0, 1]]), [1, 0, 0]))
    assert dataset.examples.fingerprint == read_dataset(frame).examples.fingerprint == expected.fingerprint


def test_csv_values_keep_their_meaning(tmp_path):
    rows = zip(
        ["1", "2", "3+"] * 3,
        ["0.30000000000000004", "n/a", ""] * 3,
        ["m²", "m2", "1_0"] * 3,
        ["é", "e\u0301", "x"] * 3,
        strict=True,
    )
    (tmp_path / "t.csv").write_text("\n".join(["rooms,size,unit,label", *map(",".join, rows)]), "utf-8")
    dataset = read_dataset(tmp_path / "t.csv")
    assert dataset.class_names == ["x", "é"]
    expected = {"rooms": ["1", "2", "3+"], "size": [0.1 + 0.2, np.nan, np.nan], "unit": ["m²", "m2", "1_0"]}
    pd.testing.assert_frame_equal(dataset.encoding.table[:3], pd.DataFrame(expected), check_exact=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X[:, 0, 0, 0], Y), "a vector or an image"),
        ((X[:, 0, :, 0], Y[1:]), "counts differ"),
        (([X, X], Y), "pass a dict"),
        ((X[:, 0, :, 0], Y + 0.5), "whole numbers"),
        (([[1, 2], [3]], [0, 1]), "Pad or resize"),
        (([], []), "no examples"),
        (pd.DataFrame({"label": Y}), "a vector or an image"),
        (iter([]), "more than once"),
    ],
)
def test_invalid_datasets_are_refused_with_the_cause(source, message):
    with pytest.raises(PgdlError, match=message):
        read_dataset(source)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label", "kind", "which column"),
        ("NA,a", "NA,", "no label in row 2"),
        ("2,NA", '"2,000",NA', "among numbers"),
        ("2,NA", "2,Red", "Spell them alike"),
    ],
)
def test_an_ambiguous_table_is_refused(old, new, message, tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN_CSV.replace(old, new))
    with pytest.raises(PgdlError, match=message):
        read_dataset(tmp_path / "t.csv")
