"""The scatter plots of the paper's calibration and augmentation experiments."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from pgdl_gan.evaluation.calibration import Calibration
from pgdl_gan.reporting.figures import COLORS, create_panels, draw_identity_line, escape_label


def plot_calibration(title: str, features: np.ndarray, target: np.ndarray, calibration: Calibration) -> Figure:
    """Plot test against synthetic accuracy with the fitted line; for margin signatures, true against predicted gap."""
    figure, (axis,) = create_panels(1)
    is_accuracy = features.ndim == 1
    x = features if is_accuracy else calibration(features)
    axis.scatter(x, target, 14, COLORS[0], alpha=0.8)
    draw_identity_line(axis, x.mean())
    if is_accuracy:
        limits = np.array([x.min(), x.max()])
        equation = f"y = {calibration.slopes[0]:.2f} x {calibration.intercept:+.2f}"
        axis.plot(limits, calibration(limits), color=COLORS[5], label=equation)
    axis.set_title(escape_label(title), fontsize=10)
    axis.set_xlabel("synthetic accuracy" if is_accuracy else "predicted gap", fontsize=9)
    axis.set_ylabel("test accuracy" if is_accuracy else "true gap", fontsize=9)
    axis.legend(fontsize=8, frameon=False)
    return figure


def plot_augmentation(test_accuracy: np.ndarray, predictions: Mapping[str, np.ndarray], groups: np.ndarray) -> Figure:
    """Plot one panel per GAN, coloured by `groups`: the value of each classifier's `augment` hyperparameter."""
    figure, axes = create_panels(len(predictions))
    for axis, (name, predicted) in zip(axes, predictions.items(), strict=True):
        for colour, group in zip(COLORS, dict.fromkeys(groups), strict=False):
            mask = groups == group
            axis.scatter(predicted[mask], test_accuracy[mask], 14, colour, label=escape_label(f"augment: {group}"))
        draw_identity_line(axis, test_accuracy.mean())
        axis.set_title(f"GAN augmentation: {name}", fontsize=10)
        axis.set_xlabel("synthetic accuracy", fontsize=9)
        axis.set_ylabel("test accuracy", fontsize=9)
        axis.legend(fontsize=8, frameon=False)
    return figure
