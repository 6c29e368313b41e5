"""The competition's TFRecord shards: two byte features, each a serialized tensor."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from pgdl_gan.portable.data.examples import Batch, Examples, validate_batch
from pgdl_gan.portable.data.readers import iter_stream_batches
from pgdl_gan.tasks.layout import Task

_FEATURES = {name: tf.io.FixedLenFeature([], tf.string) for name in ("inputs", "output")}


def _parse_record(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    features = tf.io.parse_single_example(record, _FEATURES)
    return tf.io.parse_tensor(features["inputs"], tf.float32), tf.io.parse_tensor(features["output"], tf.int32)


def create_shard_dataset(shards: list[Path]) -> tf.data.Dataset:
    """Return `shards` as the competition passes them to a submission: unbatched, and of unknown static shape."""
    return tf.data.TFRecordDataset([str(path) for path in shards]).map(
        tf.autograph.experimental.do_not_convert(_parse_record)
    )


def read_split(task: Task, split: str = "train") -> Examples:
    """Read all shards of `split`, which is "train" or "test"."""

    def iter_batches() -> Iterator[Batch]:
        for shard in task.list_shards(split):
            for inputs, labels in iter_stream_batches(create_shard_dataset([shard]), str(shard), batched=False):
                yield validate_batch(inputs, labels, str(shard))

    return Examples(iter_batches(), str(task.directory / "dataset_1" / split))


def write_split(directory: Path, batches: Iterator[Batch]) -> None:
    """Write one shard for each of `batches`. `directory` appears atomically, once all are written."""

    def create_feature(value: np.ndarray) -> tf.train.Feature:
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[tf.make_tensor_proto(value).SerializeToString()]))

    partial_directory = directory.with_name(f".{directory.name}.partial")
    partial_directory.mkdir(parents=True, exist_ok=True)
    for shard_index, (inputs, labels) in enumerate(batches):
        with tf.io.TFRecordWriter(str(partial_directory / f"shard_{shard_index}.tfrecord")) as writer:
            for x, y in zip(inputs.astype(np.float32), labels.astype(np.int32), strict=True):
                features = tf.train.Features(feature={"inputs": create_feature(x), "output": create_feature(y)})
                writer.write(tf.train.Example(features=features).SerializeToString(deterministic=True))
    os.replace(partial_directory, directory)
