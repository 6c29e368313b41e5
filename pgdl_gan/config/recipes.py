"""Recipes: the parameters that determine a synthetic test set, as frozen dataclasses that are stored with it.

The field names are the keys of recipe files. A field's default is its meaning in a stored recipe that lacks the key.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from pgdl_gan.config.validation import bounded_field, choice_field


@dataclass(frozen=True)
class Stage:
    """Training ends at `steps`, after `epochs` passes over the data (0 for no limit), or at the time limit."""

    share: float = bounded_field(1.0, 1e-6)
    """The stage's fraction of the budget, relative to the other stages."""
    batch_size: int = bounded_field(64, 2, 8192)
    steps: int = bounded_field(200_000, 1)
    epochs: int = bounded_field(0, 0)


@dataclass(frozen=True)
class ClassifierConfig(Stage):
    widths: tuple[int, ...] = bounded_field((32, 64, 128), 1, 4096)
    shape: str = choice_field("patch", "whitened", "strided", "plain")
    patch: int = bounded_field(2, 1, 16)
    """With `shape` "patch", the side in pixels of the patches that the first layer receives."""
    rate: float = bounded_field(5e-3, 0)
    muon_rate: float = bounded_field(0.0, 0)
    """If positive, Muon's learning rate for the convolutions. Adam trains the other weights at `rate`."""
    weight_decay: float = bounded_field(0.05, 0)


@dataclass(frozen=True)
class ReferencesConfig:
    """The quality classifier, in whose features a generator's samples are compared with real examples."""

    share: float = bounded_field(0.4, 1e-6)
    count: int = bounded_field(10, 2, 10)
    """Has no effect. Stored recipes contain it."""
    width: int = bounded_field(32, 2, 1024)
    """The classifier's stages have 1.5, 2 and 4 times this many channels."""
    steps: int = bounded_field(200_000, 1)


@dataclass(frozen=True)
class GeneratorConfig(Stage):
    weight: float = bounded_field(1.0, 1e-6)
    """The generator's fraction of the samples, relative to the other generator."""
    flips: str = choice_field("symmetric", "all", "none")
    """The classes whose training images are flipped horizontally at random."""
    checks: int = bounded_field(1, 1, 100)
    """The number of snapshots whose quality is measured."""
    snapshots: int = bounded_field(1, 1, 100)
    """The maximum number of snapshots that are sampled."""


@dataclass(frozen=True)
class GanConfig(GeneratorConfig):
    """The defaults are the paper's: StudioGAN's CIFAR-10 BigGAN + DiffAugment."""

    g_widths: tuple[int, ...] = bounded_field((384, 384, 384, 384), 1, 4096)
    """Channels from the coarsest level to the finest. Larger images repeat the first."""
    d_widths: tuple[int, ...] = bounded_field((192, 192, 192, 192), 1, 4096)
    d_halvings: int = bounded_field(2, 0, 4)
    """The number of discriminator blocks that downsample, at 32 pixels."""
    z_chunk: int = bounded_field(20, 1, 4096)
    embedding: int = bounded_field(128, 0, 4096)
    attention: bool = True
    g_spectral: bool = True
    d_spectral: bool = True
    augment: str = choice_field("diffaugment", "ada", "crop", "none")
    augment_fakes: bool = True
    d_steps: int = bounded_field(5, 1, 100)
    g_rate: float = bounded_field(2e-4, 0)
    d_rate: float = bounded_field(2e-4, 0)
    cool_down: float = bounded_field(0.0, 0, 1)
    """The final fraction of the run, over which both learning rates fall linearly to zero."""
    beta1: float = bounded_field(0.5, 0, 0.9999)
    beta2: float = bounded_field(0.999, 0, 0.9999)
    average_decay: float = bounded_field(0.9999, 0, 1)
    average_from: int = bounded_field(1000, 0)
    r1: float = bounded_field(0.0, 0)
    lecam: float = bounded_field(0.0, 0)
    r1_every: int = bounded_field(1, 1, 100)
    """Lazy regularization: R1 is applied every `r1_every` discriminator updates, with `r1_every` times the weight."""
    anchor: float = bounded_field(0.0, 0)
    """The weight of the reconstruction loss: the L1 error on training examples encoded by PCA."""
    whole_z: bool = False
    """Whether the first layer and every block receive all of z instead of one chunk each."""
    grain: bool = False
    """Noise injection: whether per-position noise is added after each generator block."""
    fade: float = bounded_field(0.0, 0, 1)
    """The initial fraction of the run, over which training goes from unconditional to class-conditional."""
    heads: int = bounded_field(0, 0, 1024)
    """If positive, the discriminator is a set of heads on frozen features, and this is the width of the first."""
    pose: float = bounded_field(0.0, 0, 1)
    """The standard deviation of a random affine transform inside the generator, in training on unaligned images.
    For sampling any images, the value is calibrated within `pose` of the one in training. 0 disables both."""
    patch: int = bounded_field(1, 1, 16)
    """The side in pixels of the patch that each position of the generator's last layer outputs."""
    as_published: bool = False
    """Whether training follows StudioGAN in the details that docs/recipes.md lists, such as float32."""
    subclasses: int = bounded_field(0, 0, 1024)
    """With `heads`, the maximum number of clusters per class on which both networks are conditioned."""
    guidance: float = bounded_field(0.0, 0)
    """With `heads`, for unaligned images, the weight of the feature extractor's cross-entropy on samples."""
    muon_rate: float = bounded_field(0.0, 0)
    """If positive, for images, Muon's learning rate for the hidden convolutions. Adam trains the other weights."""
    simultaneous: bool = False
    """With `heads`, one discriminator update a step and no R1, whether one batch of samples updates both networks."""
    supervision_rate: float = bounded_field(0.0, 0, 1)
    """With `simultaneous`, the step size of the multiplier that adds supervision until the classes are learned."""
    balanced_inputs: bool = False
    """With `whole_z`, whether the class embedding is amplified and the later dimensions of z are attenuated."""

    @property
    def subclass_embedding_size(self) -> int:
        """The size of the subclass embedding that follows the one-hot label."""
        return 24 if self.heads and self.subclasses else 0


@dataclass(frozen=True)
class FlowConfig(GeneratorConfig):
    widths: tuple[int, ...] = bounded_field((32, 64, 96), 1, 4096)
    """Channels from the finest level to the coarsest. Larger images repeat the last."""
    depth: int = bounded_field(1, 1, 16)
    rate: float = bounded_field(3e-3, 0)
    sampler_steps: int = bounded_field(10, 1, 1000)
    reserve: bool = False
    """Whether the flow is a fallback, trained only if the GAN fails, has low coverage, or has too little time."""


@dataclass(frozen=True)
class Recipe:
    name: str = dataclasses.field(compare=False)
    judge: ClassifierConfig = ClassifierConfig()
    """The feature extractor."""
    references: ReferencesConfig = ReferencesConfig()
    gan: GanConfig | None = None
    flow: FlowConfig | None = None
    samples: int = bounded_field(30_000, 1, 1_000_000)
    """The number of samples to draw, if the budget allows."""
    relabel: bool = True
    """Whether the estimator corrects the accuracy on the samples. If not, the estimate is the paper's."""
    remix: bool = False
    """Whether the estimate may rest on augmented training examples alone if no generator is usable."""
    backbone: str = ""
    """A pretrained network, by hub name or directory, that supplies further features to the discriminator."""
    seed: int = bounded_field(0, 0, 2**31)

    @property
    def generators(self) -> dict[str, GeneratorConfig]:
        return {name: config for name, config in (("gan", self.gan), ("flow", self.flow)) if config}

    @property
    def has_fallback(self) -> bool:
        return bool(self.gan and self.flow and self.flow.reserve)

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))
