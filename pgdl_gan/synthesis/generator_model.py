"""A stored generator snapshot as a `keras.Model`."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from pgdl_gan.config.presets import from_json
from pgdl_gan.models import biggan
from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import DataShape, unflatten
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.synthesis.sampling import SnapshotSampler, create_inference_trainer
from pgdl_gan.training.flow import FlowTrainer
from pgdl_gan.training.subclasses import draw_subclass_embeddings

_BIGGAN_ARRAYS = ("g", "g.buffers")
"""The snapshot's flat vectors of trainable and non-trainable BigGAN weights."""


@keras.saving.register_keras_serializable("pgdl_gan")
class Generator(keras.Model):
    """A class-conditional generator, called as `generator((noise, labels))`.

    `noise` is standard normal, of shape (count, noise_size), and is the only source of randomness. `labels` has shape
    (count,) and values from `classes`; any other value gives NaN. The output is float32, in the shape and range of the
    training set. Get one from `load_test_set(dataset).generator`.

    Args:
        kind: "gan" or "flow".
        recipe: The JSON form of the recipe that trained it.
        pixels: The JSON form of the `PixelMap` from its output to the data's range.
        classes: The training set's integer labels, sorted.
        array_shapes: The name and shape of each snapshot array that is not a BigGAN weight.
    """

    def __init__(
        self,
        kind: str,
        recipe: dict[str, Any],
        pixels: dict[str, Any],
        classes: list[int],
        array_shapes: dict[str, list[int]],
        name: str = "generator",
        trainable: bool = True,
    ) -> None:
        super().__init__(name=name, trainable=trainable, dtype="float32")
        arguments = {"kind": kind, "recipe": recipe, "pixels": pixels, "classes": classes, "array_shapes": array_shapes}
        for attribute, value in (("_arguments", arguments), ("_pixel_map", PixelMap(**pixels))):
            object.__setattr__(self, attribute, value)  # Keras would wrap their lists and dicts for tracking
        self.kind, self.classes = kind, np.array(classes)
        self._arrays = [
            self.add_weight(shape=shape, initializer="zeros", trainable=False, name=array_name)
            for array_name, shape in sorted(array_shapes.items())
        ]
        parsed_recipe, hwc_shape = from_json(recipe), self._pixel_map.hwc_shape
        if kind == "gan":
            assert parsed_recipe.gan
            data_shape, rng = DataShape(*hwc_shape, len(classes)), np.random.default_rng(0)  # type: ignore[call-arg]
            self.network = biggan.Generator(parsed_recipe.gan, data_shape, rng, "float32", False)
            self.noise_size = self.network.z_size + self.network.noise_byte_count + 1  # the last selects a subclass
        else:
            self._trainer = create_inference_trainer(kind, parsed_recipe, self._pixel_map, len(classes))
            self.noise_size = math.prod(hwc_shape)
        self.input_spec = [keras.InputSpec(shape=(None, self.noise_size)), keras.InputSpec(min_ndim=1, max_ndim=2)]
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return self._arguments | {"name": self.name, "trainable": self.trainable}

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (input_shape[0][0], *self._pixel_map.shape)

    def call(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        noise, labels = inputs
        is_class = ops.cast(ops.reshape(labels, (-1, 1)), "float32") == self.classes.astype("float32")
        one_hot, class_indices = ops.cast(is_class, "float32"), ops.argmax(ops.cast(is_class, "int32"), 1)
        names = sorted(self._arguments["array_shapes"])
        state = {name: ops.convert_to_tensor(array) for name, array in zip(names, self._arrays, strict=True)}
        if self.kind == "gan":
            z, normal = noise[:, : self.network.z_size], noise[:, self.network.z_size :]
            uniform = (1 + ops.erf(normal / math.sqrt(2))) / 2
            if state:
                one_hot = ops.concatenate([one_hot, draw_subclass_embeddings(state, uniform[:, -1], class_indices)], 1)
            images = self.network(z, 255 * uniform[:, :-1], one_hot, training=False)
        else:
            assert isinstance(self._trainer, FlowTrainer)
            images = self._trainer.integrate(state, ops.reshape(noise, (-1, *self._pixel_map.hwc_shape)), class_indices)
        is_known = ops.reshape(ops.any(is_class, 1), (-1, *[1] * len(self._pixel_map.shape)))
        return ops.where(is_known, _decode(ops.clip(images, -1, 1), self._pixel_map), math.nan)


def _decode(images: Tensor, pixels: PixelMap) -> Tensor:
    """Map NHWC `images` in [-1, 1] to the data's range and shape: as `PixelMap.decode`, without quantization."""
    low, high = (ops.convert_to_tensor(bound, "float32") for bound in (pixels.low, pixels.high))
    x = (images + 1) * ((high - low) / 2) + low
    if any(pixels.whole):
        x = ops.where(np.array(pixels.whole), ops.round(x), x)
    if pixels.standardized:
        min_std = math.prod(pixels.shape) ** -0.5
        x = (x - ops.mean(x, (1, 2, 3), keepdims=True)) / ops.maximum(ops.std(x, (1, 2, 3), keepdims=True), min_std)
    is_channels_first = pixels.is_image and len(pixels.shape) == 3 and tuple(pixels.shape) != pixels.hwc_shape
    return ops.moveaxis(x, -1, 1) if is_channels_first else ops.reshape(x, (-1, *pixels.shape))


def create_generator(sampler: SnapshotSampler) -> Generator:
    """Return the best snapshot of `sampler` as a Keras model."""
    snapshot = next(iter(sampler.snapshots.values()))
    shapes = {name: list(array.shape) for name, array in snapshot.items() if name not in _BIGGAN_ARRAYS}
    pixels = sampler.test_set.pixels.to_json()
    generator = Generator(sampler.kind, sampler.recipe_json, pixels, sampler.classes.tolist(), shapes)
    for name, variable in zip(sorted(shapes), generator._arrays, strict=True):
        variable.assign(snapshot[name])
    if sampler.kind == "gan":
        variable_groups = generator.network.trainable_variables, generator.network.non_trainable_variables
        for name, variables in zip(_BIGGAN_ARRAYS, variable_groups, strict=True):
            for variable, value in zip(variables, unflatten(snapshot[name], variables), strict=True):
                variable.assign(value)
    return generator
