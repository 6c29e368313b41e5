"""Converts the recipes of cache format 1."""

from __future__ import annotations

import json
from dataclasses import replace
from importlib.resources import files

from pgdl_gan.config.plan import compute_digest, fit_recipe_to_data
from pgdl_gan.config.presets import Request, from_json, get_base_name, get_presets, is_complete_recipe, resolve_recipe
from pgdl_gan.config.recipes import FlowConfig, GanConfig, Recipe
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.metadata import TrainingSetMetadata

GENERATOR_FIELDS = {"share", "batch_size", "steps", "epochs", "weight", "flips", "checks", "snapshots"}
GAN_FIELDS = GENERATOR_FIELDS | {
    "g_widths", "d_widths", "d_halvings", "z_chunk", "embedding", "attention", "g_spectral", "d_spectral", "augment",
    "augment_fakes", "d_steps", "g_rate", "d_rate", "cool_down", "beta1", "beta2", "average_decay", "average_from",
    "r1", "lecam",
}  # fmt: skip
FLOW_FIELDS = GENERATOR_FIELDS | {"widths", "depth", "rate", "sampler_steps"}
"""The fields that format 1's digest always covered. It covered other fields only at non-default values."""


def get_effective_format1_recipe(recipe: Recipe, device: str, training_set: TrainingSetMetadata) -> Recipe:
    """Return the effective recipe. With heads, format 1 disabled R1 and doubled `d_rate` without storing it."""
    gan = recipe.gan
    if gan and gan.heads and PixelMap(**training_set["pixels"]).is_image:
        gan = replace(gan, r1=0.0, d_rate=2 * gan.d_rate)
    references = get_presets(device == "gpu")["default"].references
    return fit_recipe_to_data(replace(recipe, gan=gan, references=references), training_set)


def resolve_format1_request(request: Request, device: str) -> tuple[Recipe, str]:
    """Return format 1's recipe for `request` and its digest, which alone identifies an unfinished entry."""
    stored = json.loads(files(__package__).joinpath("format1_presets.json").read_text())
    recipes = {fields["name"]: from_json(fields) for key, fields in stored.items() if key.startswith(device)}
    is_custom = request.keys() - {"base", "seed"} and not is_complete_recipe(request)
    name = request.get("name", get_base_name(request) + "-custom" * bool(is_custom))
    recipe = replace(resolve_recipe(request, recipes), name=name)
    if recipe.backbone:
        raise PgdlError("Cache format 1 does not support `backbone`.")
    values = recipe.to_json()
    del values["references"], values["backbone"], values["judge"]["shape"], values["judge"]["muon_rate"]
    for stage, config_class, digest_fields in (("gan", GanConfig, GAN_FIELDS), ("flow", FlowConfig, FLOW_FIELDS)):
        for key in set(values[stage] or ()) - digest_fields:
            if values[stage][key] == getattr(config_class, key):
                del values[stage][key]
    return recipe, compute_digest(values)
