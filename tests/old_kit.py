"""Calls a submission as the organisers' kit does, with none of our code. Runs on Python 3.6.

Usage: python old_kit.py TASK SUBMISSION
"""

import glob
import json
import sys

# TensorFlow does not depend on these, so a platform's image may lack them. None makes an import fail.
sys.modules.update(dict.fromkeys(["click", "jax", "jinja2", "matplotlib", "pandas", "PIL", "scipy", "sklearn", "yaml"]))

import h5py  # noqa: E402
import tensorflow as tf  # noqa: E402

task, submission = sys.argv[1:]
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in str(finder).lower()]
sys.path.append(submission)
complexity = __import__("complexity").complexity


def parse_record(record):
    features = tf.io.parse_single_example(
        record, {key: tf.io.FixedLenFeature([], tf.string) for key in ("inputs", "output")}
    )
    return tf.io.parse_tensor(features["inputs"], tf.float32), tf.io.parse_tensor(features["output"], tf.int32)


dataset, values = tf.data.TFRecordDataset(glob.glob(task + "/dataset_1/train/*")).map(parse_record), {}
for name in ("model_0", "model_21"):
    tf.keras.backend.clear_session()
    model = tf.keras.Sequential([tf.keras.layers.Flatten(), tf.keras.layers.Dense(4)])
    model.build((None, 8, 8, 1))
    with h5py.File(f"{task}/{name}/weights.hdf5", "r") as file:
        model.set_weights([file[f"dense_0/dense_0/{weight}:0"][()] for weight in ("kernel", "bias")])
    values[name] = complexity(model, dataset)
assert all(
    module.__file__.startswith(submission) for name, module in sys.modules.items() if name.startswith("pgdl_gan")
)
print(json.dumps({"values": values, "model": type(model).__module__}))
