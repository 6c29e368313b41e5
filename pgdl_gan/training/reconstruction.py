"""The encoder of the reconstruction loss (recipe key `anchor`): a fixed linear map from an example to a latent.

A briefly trained GAN drops modes. Reconstructing every training example makes it cover all of them. The latent is the
example's leading principal components about its class mean, whitened to match the prior. Sampling uses only the prior.
"""

from __future__ import annotations

import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import State
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.pca import compute_class_means, compute_principal_axes, downsample_to_rows

MAX_SIDE = 32


def fit_encoder(batches: Batches, flips: np.ndarray, latent_size: int) -> State:
    """Return the state entries that `encode_latents` needs."""
    images, labels = batches.load_subset(flips)
    x = ops.convert_to_numpy(downsample_to_rows(images, MAX_SIDE))
    means = compute_class_means(x, labels, batches.data_shape.classes)
    axes, stds = compute_principal_axes(x - means[labels], latent_size)
    axes = np.pad(axes / stds, ((0, 0), (0, latent_size - len(stds))))
    return {"anchor.means": means, "anchor.axes": axes, "anchor.free": np.float32(np.arange(latent_size) >= len(stds))}


def encode_latents(state: State, images: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """Return the latents of `images`. `noise` fills the latent dimensions beyond the rank of the data."""
    centred = downsample_to_rows(images, MAX_SIDE) - ops.take(state["anchor.means"], labels, axis=0)
    return ops.clip(ops.matmul(centred, state["anchor.axes"]), -4, 4) + noise * state["anchor.free"]
