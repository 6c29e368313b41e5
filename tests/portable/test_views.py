"""Augmented examples are a function of the training set, the test set and fixed seeds."""

import numpy as np
import pytest
from helpers import make_blobs

from pgdl_gan.data.training_set import describe_training_set
from pgdl_gan.portable.data.augmentation import AugmentationParams, augment_images
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet
from pgdl_gan.portable.data.views import GENERATED, MIRROR, PAIRED_AUGMENTATIONS, TRAINING, View, ViewReader


def create_reader(shape, symmetry=(0.0, 0.0, 0.0)):
    """The samples are the training examples."""
    training = read_once(make_blobs(100, shape=shape))
    meta = describe_training_set(training, "") | {"symmetry": symmetry}
    codes = PixelMap(**meta["pixels"]).encode(training.get_inputs(slice(None)))
    samples = Samples(codes, np.searchsorted(training.classes, training.labels))
    return ViewReader(training, SyntheticTestSet(meta, {"gan": samples}))


@pytest.mark.parametrize("shape", [(8, 8, 1), (6, 10, 3), (3, 8, 8), (8, 8)])
@pytest.mark.parametrize("name", PAIRED_AUGMENTATIONS)
def test_both_datasets_get_the_same_draws_in_any_reading_order(name, shape):
    reader = create_reader(shape)
    expected = create_reader(shape).read_inputs(View(GENERATED, name), 0, 100)
    tail, head = (reader.read_inputs(View(TRAINING, name), *bounds) for bounds in ((45, 200), (0, 45)))
    np.testing.assert_array_equal(np.concatenate([head, tail[:55]]), expected)
    assert expected.shape == (100, *shape) and expected.dtype == np.float32
    assert np.abs(tail[55:] - expected).mean() > 0.3  # a second pass has other draws


def test_only_training_images_of_symmetric_classes_are_mirrored():
    reader = create_reader((8, 8, 1), (1.0, 0.0, 0.0))
    plain, mirrored = (reader.read_inputs(view, 0, 100) for view in (View(GENERATED), View(TRAINING, MIRROR)))
    is_symmetric = (reader.labels[TRAINING] == 0)[:, None, None, None]
    np.testing.assert_array_equal(mirrored, np.where(is_symmetric, plain[:, :, ::-1], plain))
    for view in (View(GENERATED, name) for name in PAIRED_AUGMENTATIONS):
        np.testing.assert_array_equal(
            reader.read_inputs(view, 0, 100), create_reader((8, 8, 1)).read_inputs(view, 0, 100)
        )


def test_zero_strength_is_the_identity_and_color_transfer_takes_the_partners_mean():
    codes, partners = np.random.default_rng(0).integers([[[[[60]]]], [[[[120]]]]], 180, (2, 5, 9, 12, 3), "uint8")
    np.testing.assert_array_equal(augment_images(codes, partners, AugmentationParams(), 0), codes)
    transferred = augment_images(codes, partners, AugmentationParams(color_transfer=1.0), 0)
    np.testing.assert_allclose(transferred.mean((1, 2)), partners.mean((1, 2)), atol=0.5)
