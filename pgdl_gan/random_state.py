"""Keeps work inside a user's training loop from advancing that loop's random number generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from pgdl_gan.portable.data.readers import is_tf_dataset


@contextmanager
def preserve_random_state(dataset: Any) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and PyTorch, and that of `dataset` if it is a DataLoader."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            own_generators = (
                getattr(owner, "generator", None) for owner in (dataset, getattr(dataset, "sampler", None))
            )
            for generator in (torch.default_generator, *own_generators):
                if isinstance(generator, torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
        yield


def detach_shuffle_state(dataset: Any) -> Any:
    """Return a copy of a `tf.data.Dataset` whose shuffles have seed generators of their own, or any other `dataset`.

    Each pass over a shuffled dataset advances its seed generator, which changes the order of all later epochs.
    """
    if not is_tf_dataset(dataset):
        return dataset
    import tensorflow as tf

    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        )  # 1 is "ignore"
    except tf.errors.OpError:  # it holds a resource that cannot be serialized
        return dataset
    graph_def = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    shuffles = [node for node in graph_def.node if node.op == "ShuffleDatasetV3"]
    if not shuffles:
        return dataset
    for shuffle in shuffles:
        shuffle.input[4] = graph_def.node.add(name=f"{shuffle.name}/own_seed_generator", op="DummySeedGenerator").name
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph_def.SerializeToString())
    copy = tf.data.experimental.from_variant(variant, dataset.element_spec)
    copy.class_names = getattr(dataset, "class_names", None)
    return copy
