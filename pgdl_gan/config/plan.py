"""The plan: the parameters of a synthetic test set that are fixed before training. Its digest names the cache entry."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from pgdl_gan.config.presets import Request, from_json, get_base_name, get_presets, is_complete_recipe, resolve_recipe
from pgdl_gan.config.recipes import Recipe
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.metadata import TrainingSetMetadata

MAX_FADE_CLASS_SIZE = 500
"""Class conditioning is introduced gradually only below this mean class size (Shahbazi et al. 2022)."""
MIN_GENERATOR_SECONDS = 15
LARGE_SIDE = 64


def compute_digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def normalize_request(request: Request) -> Request:
    """Return the canonical form of `request`, with its default base and seed filled in."""
    return request if is_complete_recipe(request) else {"seed": 0} | request | {"base": get_base_name(request)}


def fit_recipe_to_data(recipe: Recipe, training_set: TrainingSetMetadata) -> Recipe:
    """Return `recipe` with the options that do not apply to `training_set` disabled, as it is run and stored."""
    gan, flow = recipe.gan, recipe.flow
    if gan and training_set["examples"] >= MAX_FADE_CLASS_SIZE * len(training_set["classes"]):
        gan = replace(gan, fade=0.0)
    if not PixelMap(**training_set["pixels"]).is_image:
        gan = gan and replace(
            gan, heads=0, augment="none", flips="none", attention=False, grain=False, pose=0.0, muon_rate=0.0
        )
        if recipe.backbone:
            raise PgdlError(f"`backbone` needs images, but the inputs have shape {training_set['pixels']['shape']}.")
        flow = flow and replace(flow, flips="none")
    if gan and not gan.heads:
        gan = replace(gan, subclasses=0, guidance=0.0)
    if gan and (not gan.heads or gan.d_steps > 1 or gan.r1 or gan.as_published):
        gan = replace(gan, simultaneous=False, supervision_rate=0.0)
    return replace(recipe, gan=gan, flow=flow)


def get_effective_recipe(request: Request, device: str, training_set: TrainingSetMetadata) -> Recipe:
    """Return the effective recipe for `request` on `device`, "cpu" or "gpu"."""
    named_recipes = get_presets(device == "gpu", PixelMap(**training_set["pixels"]).side)
    recipe = resolve_recipe(request, named_recipes)
    equivalent = [
        name
        for name, item in named_recipes.items()
        if fit_recipe_to_data(item, training_set) == fit_recipe_to_data(recipe, training_set)
    ]
    preset_name = recipe.name.removesuffix("-custom")
    return replace(
        fit_recipe_to_data(recipe, training_set), name=preset_name if preset_name in equivalent else recipe.name
    )


@dataclass(frozen=True)
class Plan:
    training_set: TrainingSetMetadata
    request: Request
    recipe: Recipe
    budget: float
    device: str
    changes_each_pass: bool = False

    @property
    def shares(self) -> dict[str, float]:
        """The relative time of each stage, in order. Unused time goes to the later stages."""
        recipe = self.recipe
        shares = {"judge": recipe.judge.share, "references": recipe.references.share}
        planned = ["gan"] if recipe.has_fallback else recipe.generators
        return shares | {name: recipe.generators[name].share for name in planned}

    @property
    def min_generator_seconds(self) -> float:
        """The CPU time to compile a generator, check it and draw a few samples."""
        side = PixelMap(**self.training_set["pixels"]).side
        return MIN_GENERATOR_SECONDS * max(side / LARGE_SIDE, 1)

    def require_enough_time(self) -> None:
        """Raise `PgdlError` if the recipe needs a generator that would far exceed the budget on large images."""
        if (
            not self.recipe.remix
            and self.min_generator_seconds > MIN_GENERATOR_SECONDS
            and self.budget < 2 * self.min_generator_seconds
        ):
            raise PgdlError(
                f"On images of this size the recipe {self.recipe.name} needs a budget of "
                f"{2 * self.min_generator_seconds:.0f}s at least. The default recipe can do with less."
            )

    @property
    def digest(self) -> str:
        return compute_digest(self.recipe.to_json() | {"name": None})

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"recipe": self.recipe.to_json(), "shares": self.shares}

    @staticmethod
    def from_json(values: dict[str, Any]) -> Plan:
        fields = {key: value for key, value in values.items() if key in Plan.__annotations__}
        fields["recipe"] = from_json(values["recipe"])
        return Plan(**fields)
