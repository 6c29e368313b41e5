"""Helpers for the tests of dataset readers and model adapters."""

import numpy as np

from pgdl_gan.data.datasets import DatasetOptions, read_dataset
from pgdl_gan.evaluation.adapters import create_adapter
from pgdl_gan.evaluation.diagnosis import check_preprocessing
from pgdl_gan.evaluation.input_converters import get_declared_resize_options
from pgdl_gan.evaluation.model_files import load_model_file
from pgdl_gan.evaluation.preprocessed_model import ModelOptions, PreprocessedModel
from pgdl_gan.portable.data.pixels import fit_pixel_map
from pgdl_gan.portable.inference.classifier import Classifier, check_model


def prepare_model(model, data, label=None, **model_options):
    adapter = create_adapter(load_model_file(model) if hasattr(model, "exists") else model, model_options.get("output"))
    dataset = read_dataset(data, DatasetOptions(get_declared_resize_options(adapter), label))
    return PreprocessedModel(adapter, dataset, ModelOptions(**model_options))


def generate_noise(examples, count=30):
    """Return inputs as an untrained generator would produce them."""
    pixels = fit_pixel_map(examples)
    return pixels.decode(pixels.quantize(np.random.default_rng(0).uniform(-1, 1, (count, *pixels.hwc_shape))))


def compute_training_accuracy(model, data, **options):
    """Return the training accuracy, after the product's checks and a call on generated inputs."""
    prepared = prepare_model(model, data, **options)
    examples = prepared.dataset.examples
    check_model(prepared, examples)
    check_preprocessing(prepared)
    if prepared.dataset.can_generate:
        assert len(prepared(generate_noise(examples))) == 30
    return Classifier(prepared, examples.shape).compute_accuracy(examples)
