"""Options that several commands share. Each group is passed to its command as one object."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pgdl_gan.config.settings import load_settings
from pgdl_gan.runtime import start_backend

Command = Callable[..., None]
PATH = click.Path(path_type=Path)

task_option = click.option("--task", "task_names", multiple=True, help="Only this task. May be repeated.")
cache_option = click.option(
    "--cache", "cache_directory", type=PATH, help="The cache directory. [default: PGDL_GAN_CACHE, or the user's cache]"
)
distribute_option = click.option("--distribute", is_flag=True, help="Train on all GPUs. TF_CONFIG adds other machines.")
dataset_option = click.option("--dataset", help="For DEMOGEN: its dataset. [default: tfds:cifar10 or tfds:cifar100]")


def add_output_option(
    name: str = "output_directory", description: str = "The output directory. Valid results in it are reused."
) -> Callable[[Command], Command]:
    return click.option("--out", name, type=PATH, required=True, help=description)


def add_measure_option(*choices: str, **options: Any) -> Callable[[Command], Command]:
    return click.option("--measure", type=click.Choice(choices, case_sensitive=False), show_default=True, **options)


def pass_tasks(command: Command) -> Command:
    """Add DATA and the options that select its tasks, start the backend, and pass `tasks`."""

    @click.argument("data", type=PATH)
    @task_option
    @dataset_option
    @functools.wraps(command)
    def invoke_command(data: Path, task_names: tuple[str, ...], dataset: str | None, **arguments: Any) -> None:
        from pgdl_gan.tasks.discovery import find_tasks_in_any_layout

        tasks = find_tasks_in_any_layout(data, task_names, dataset)
        start_backend()
        command(tasks=tasks, **arguments)

    return invoke_command


def pass_cache(command: Command) -> Command:
    """Add --cache, and pass `cache`."""

    @cache_option
    @functools.wraps(command)
    def invoke_command(cache_directory: Path | None, **arguments: Any) -> None:
        from pgdl_gan.cache.entries import Cache

        command(cache=Cache(load_settings(cache_directory).cache), **arguments)

    return invoke_command


def pass_settings(command: Command) -> Command:
    """Add the options that select a synthetic test set, and pass `settings`."""

    @click.option(
        "--recipe",
        help="default, guided, biggan, flow, paper, biggan-plain, biggan-ada, sngan, sagan, or a .json file. "
        "[default: PGDL_GAN_RECIPE]",
    )
    @click.option(
        "--budget", help="Wall time for one synthetic test set, such as 90s or 2h. [default: PGDL_GAN_BUDGET, or 20m]"
    )
    @click.option("--seed", type=click.IntRange(0), help="The random seed of training. It overrides the recipe's.")
    @click.option(
        "--backbone", help="A pretrained network for photos: a directory, or a name like timm/resnet18.a1_in1k."
    )
    @cache_option
    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> None:
        from pgdl_gan.config.presets import get_presets, resolve_recipe

        settings = load_settings(*map(arguments.pop, ("cache_directory", "recipe", "budget", "seed", "backbone")))
        resolve_recipe(settings.recipe, get_presets(on_gpu=False))  # validates the recipe before any slow import
        command(settings=settings, **arguments)

    return invoke_command


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*(?:[x,]\s*(\d{1,6})\s*)?", text.lower())):
        raise click.BadParameter(f"Expected a side length, or HEIGHTxWIDTH, such as 96 or 96x128. Received {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def pass_dataset_options(command: Command) -> Command:
    """Add the options for reading a dataset, and pass `dataset_options`."""

    @click.option("--size", callback=_parse_size, help="The image size, such as 96 or 96x128. [default: the model's]")
    @click.option("--channels", type=click.IntRange(1, 4), help="1 for grayscale, 3 for RGB. [default: the model's]")
    @click.option("--resize", default="stretch", show_default=True, help="The resize method: stretch, crop or pad.")
    @click.option(
        "--antialias/--no-antialias",
        default=None,
        help="Antialias when downsampling, as PyTorch's loaders do and Keras's do not.",
    )
    @click.option("--label", help="The label column. [default: the one named label, class, target or y]")
    @functools.wraps(command)
    def invoke_command(label: str | None, **arguments: Any) -> None:
        from pgdl_gan.data.datasets import DatasetOptions
        from pgdl_gan.data.images import ResizeOptions

        resize_options = ResizeOptions(*map(arguments.pop, ("size", "channels", "resize", "antialias")))
        command(dataset_options=DatasetOptions(resize_options, label), **arguments)

    return invoke_command
