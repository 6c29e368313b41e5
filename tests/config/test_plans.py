"""Recipes, plans, and the layout of the package."""

import ast
import graphlib

import pytest
from helpers import ROOT, make_blobs

from pgdl_gan import PgdlError
from pgdl_gan.config.plan import Plan, get_effective_recipe
from pgdl_gan.config.presets import get_presets, resolve_recipe
from pgdl_gan.config.settings import load_settings
from pgdl_gan.data.training_set import describe_training_set
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.synthesis.provider import get_or_build_entry


def describe_blobs(count=100, shape=(8, 8, 1)):
    return describe_training_set(read_once(make_blobs(count, shape=shape)), "")


@pytest.mark.parametrize(
    ("recipe_request", "message"),
    [
        ({"base": "stylegan"}, "no recipe 'stylegan'"),
        ({"flow": {"speed": 1}}, "flow.speed is unknown"),
        ({"flow": {"steps": "many"}}, "flow.steps must be a whole number"),
        ({"samples": 0}, "from 1 to"),
        ({"flow": None, "gan": None}, "neither"),
    ],
)
def test_an_invalid_recipe_raises_a_specific_error(recipe_request, message):
    with pytest.raises(PgdlError, match=message):
        resolve_recipe(recipe_request, get_presets(on_gpu=False))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_saved_recipe_means_the_same_on_other_hardware(on_gpu):
    for recipe in get_presets(on_gpu).values():
        assert resolve_recipe(recipe.to_json(), get_presets(not on_gpu)) == recipe


def test_a_cpu_and_a_gpu_have_the_same_stages():
    cpu, gpu = (
        Plan(describe_blobs(), {}, get_effective_recipe({}, device, describe_blobs()), 60, device)
        for device in ("cpu", "gpu")
    )
    assert cpu.shares == gpu.shares and list(cpu.shares) == ["judge", "references", "gan"]


def test_the_stored_recipe_is_what_runs():
    from learners import create_trainer

    recipe = get_effective_recipe({"base": "biggan", "gan": {"r1": 3, "d_rate": 0.007}}, "cpu", describe_blobs())
    assert create_trainer(recipe.to_json()).config == recipe.gan and (recipe.gan.r1, recipe.gan.d_rate) == (3, 0.007)
    fades = [get_effective_recipe({"gan": {"fade": 0.3}}, "cpu", describe_blobs(n)).gan.fade for n in (100, 2000)]
    assert fades == [0.3, 0]
    assert not get_effective_recipe({}, "cpu", describe_blobs(shape=(4,))).gan.heads


def test_paper_has_studiogans_sizes_for_64_pixels():
    gan = get_effective_recipe({"base": "paper"}, "gpu", describe_blobs(30, (64, 64, 3))).gan
    assert (gan.g_widths[0], gan.d_widths[-1], gan.batch_size, gan.d_steps) == (1280, 1280, 1024, 1)


def test_imports_are_acyclic_and_portable_imports_only_itself():
    package, imports = ROOT / "pgdl_gan", {}
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in package.rglob("[!_]*.py")}
    for module, path in modules.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        named = {
            name for node in nodes for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        }
        imports[module] = named & modules.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
    assert all(".portable." in name for module in modules if ".portable." in module for name in imports[module])


def test_an_insufficient_budget_for_large_images_raises_before_training(no_training):
    with pytest.raises(PgdlError, match="budget of 60s at least"):
        get_or_build_entry(read_once(make_blobs(30, shape=(128, 128, 1))), load_settings(recipe="biggan", budget="20s"))
