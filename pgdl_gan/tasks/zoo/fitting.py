"""Trains one classifier of the zoo."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.progress import show_progress
from pgdl_gan.tasks.models import Sequential
from pgdl_gan.tasks.zoo.grid import Point, SharedOptions
from pgdl_gan.tasks.zoo.objective import TrainingObjective

SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda fraction: min(1, 2 * (1 - fraction)),
    "cosine": lambda fraction: (1 + math.cos(math.pi * fraction)) / 2,
    "steps": lambda fraction: 0.1 ** ((fraction >= 0.5) + (fraction >= 0.75)),
    "constant": lambda fraction: 1.0,
}
"""The learning rate's factor, from the completed fraction of `max_epochs`."""
EVALUATION_INTERVAL_EPOCHS = 3


def fit_classifier(
    model: Sequential,
    point: Point,
    shared_options: SharedOptions,
    train: Examples,
    name: str,
    checkpoint_epochs: list[int],
) -> Iterator[tuple[float, int]]:
    """Train `model`, and yield its training accuracy and the epoch.

    Yields at each of `checkpoint_epochs` or, if that is empty, once: at `fit_accuracy` or `max_epochs`.
    """
    if point.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(point.learning_rate, point.momentum)
    else:
        optimizer = keras.optimizers.Adam(point.learning_rate)
    optimizer.build(model.trainable_weights)  # a function that creates variables is traced twice
    classifier = Classifier(model, train.shape)
    first_images = train.get_inputs(next(train.iter_slices()))
    objective = TrainingObjective(model, point, (float(first_images.min()), float(first_images.max())))

    @tf.function(autograph=False, reduce_retracing=True)
    def run_step(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = objective.call((images, labels))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    rng, last_epoch = np.random.default_rng(point.seed), max(checkpoint_epochs or [shared_options.max_epochs])
    with show_progress(name) as report_progress:
        for epoch in range(1, last_epoch + 1):
            factor = SCHEDULES[point.schedule]((epoch - 1) / shared_options.max_epochs)
            optimizer.learning_rate.assign(point.learning_rate * factor)
            for indices in np.array_split(rng.permutation(len(train)), math.ceil(len(train) / point.batch_size)):
                run_step(tf.constant(train.get_inputs(indices)), tf.constant(train.labels[indices]))
            if epoch % EVALUATION_INTERVAL_EPOCHS == 0 or epoch in (last_epoch, *checkpoint_epochs):
                accuracy = classifier.compute_accuracy(train)
                report_progress(epoch / last_epoch, f"epoch {epoch}  training accuracy {accuracy:.3f}")
                if epoch in checkpoint_epochs:
                    yield accuracy, epoch
                elif not checkpoint_epochs and (accuracy >= shared_options.fit_accuracy or epoch == last_epoch):
                    yield accuracy, epoch
                    return
