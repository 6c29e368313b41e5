"""Declares the commands. Each imports its implementation lazily, so that `--help` and usage errors are fast."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pgdl_gan import __version__
from pgdl_gan.baselines.names import MEASURES, SIGNATURES
from pgdl_gan.cli.options import (
    PATH,
    add_measure_option,
    add_output_option,
    dataset_option,
    distribute_option,
    pass_cache,
    pass_dataset_options,
    pass_settings,
    pass_tasks,
    task_option,
)
from pgdl_gan.config.settings import Settings
from pgdl_gan.portable.errors import PgdlError, exit_on_error
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.runtime import start_backend

if TYPE_CHECKING:
    from pgdl_gan.cache.entries import Cache
    from pgdl_gan.data.datasets import DatasetOptions
    from pgdl_gan.tasks.layout import Task


class ErrorHandlingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with exit_on_error():
            return super().invoke(ctx)


@click.group(cls=ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Predict how well trained classifiers generalize, with no test data."""


@main.command("rank")
@click.argument("data")
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@add_output_option(description="The directory for ranking.csv and the report.")
@click.option(
    "--normalize",
    help="The models' input normalization: unit, signed, imagenet, caffe, standardized, or MEANS/DEVIATIONS.",
)
@click.option("--classes", help="Comma-separated labels, in the order of the models' outputs. [default: alphabetical]")
@click.option("--output", help="The name or index of the output with the class scores, if there are several.")
@click.option("--test-accuracy", type=PATH, help="A JSON file of the models' known test accuracies, to compare with.")
@pass_dataset_options
@pass_settings
def rank_command(
    data: str,
    models: tuple[Path, ...],
    output_directory: Path,
    normalize: str | None,
    classes: str | None,
    output: str | None,
    test_accuracy: Path | None,
    dataset_options: DatasetOptions,
    settings: Settings,
) -> None:
    """Rank models by their predicted test accuracy.

    DATA is their training set: an image directory, a CSV or .npz file, or tfds:NAME. A MODEL is a .keras, Keras 2 .h5,
    SavedModel or .onnx file, or a directory of them.
    """
    from pgdl_gan.evaluation.model_files import find_models
    from pgdl_gan.evaluation.preprocessed_model import ModelOptions

    model_paths = find_models(models)
    model_options = ModelOptions(normalize, output, [name.strip() for name in classes.split(",")] if classes else None)
    start_backend()
    from pgdl_gan.cli.rank import rank_models
    from pgdl_gan.evaluation.model_evaluator import ModelEvaluator

    evaluator = ModelEvaluator(data, dataset_options, model_options, settings)
    rank_models(model_paths, evaluator, output_directory, test_accuracy)


@main.command("run")
@add_output_option()
@add_measure_option(*MEASURES, default=SYNTHETIC)
@distribute_option
@pass_settings
@pass_tasks
def run_command(tasks: list[Task], output_directory: Path, measure: str, distribute: bool, settings: Settings) -> None:
    """Predict each model's generalization gap, and score the predictions if DATA has ground truth."""
    from pgdl_gan.cli.run import run_tasks

    run_tasks(tasks, output_directory, measure, settings, distribute=distribute)


@main.command("report")
@add_output_option()
@add_measure_option(*MEASURES, default=SYNTHETIC)
@click.option("--frechet", is_flag=True, help="Add the Fréchet distances among training, test and synthetic sets.")
@pass_settings
@pass_tasks
def report_command(tasks: list[Task], output_directory: Path, measure: str, frechet: bool, settings: Settings) -> None:
    """Write OUT/report.html, reusing the results of `run`."""
    from pgdl_gan.cli.run import run_tasks

    run_tasks(tasks, output_directory, measure, settings, with_frechet=frechet)


@main.command("train")
@click.argument("data")
@task_option
@distribute_option
@pass_dataset_options
@pass_settings
def train_command(
    data: str, task_names: tuple[str, ...], distribute: bool, dataset_options: DatasetOptions, settings: Settings
) -> None:
    """Train generators and cache their synthetic test sets.

    DATA is a directory of tasks or of images, a CSV or .npz file, or tfds:NAME.
    """
    start_backend()
    from pgdl_gan.cli.data import find_training_sets
    from pgdl_gan.cli.train import build_test_sets, select_backend

    backend = select_backend(distribute)
    readers = find_training_sets(data, task_names, dataset_options).values()
    build_test_sets((read_training_set() for read_training_set in readers), settings, backend)


@main.command("score")
@click.argument("reference", type=PATH)
@click.argument("predictions", type=PATH)
@click.argument("output_directory", type=PATH, metavar="OUT")
def score_command(reference: Path, predictions: Path, output_directory: Path) -> None:
    """Score a directory of .predict files as the competition does."""
    from pgdl_gan.competition.scoring import score_directories

    score_directories(reference, predictions, output_directory)


@main.command("compare")
@add_output_option()
@add_measure_option(*MEASURES, default=MEASURES, multiple=True, help="May be repeated.")
@pass_settings
@pass_tasks
def compare_command(tasks: list[Task], output_directory: Path, measure: tuple[str, ...], settings: Settings) -> None:
    """Tabulate each measure's CMI on each task, with bootstrap intervals."""
    from pgdl_gan.cli.compare import compare_measures

    compare_measures(tasks, output_directory, measure, settings)


@main.command("augmentation")
@add_output_option()
@pass_settings
@pass_tasks
def augmentation_command(tasks: list[Task], output_directory: Path, settings: Settings) -> None:
    """Reproduce the paper's study: GANs that augment real images only, nothing, or both (DiffAugment)."""
    from pgdl_gan.cli.compare import compare_augmentations

    compare_augmentations(tasks, output_directory, settings)


@main.command("calibrate")
@click.argument("source", type=PATH)
@add_output_option()
@task_option
@add_measure_option(SYNTHETIC, *SIGNATURES, default=SYNTHETIC)
@click.option("--apply", "calibration_path", type=PATH, help="Apply this calibration file instead of fitting one.")
@dataset_option
@pass_settings
def calibrate_command(**arguments: Any) -> None:
    """Fit test accuracy to a predictor. SOURCE is a directory of tasks, a DEMOGEN directory, or a CSV of models."""
    from pgdl_gan.cli.calibrate import run_calibration

    run_calibration(**arguments)


@main.command("bundle")
@click.argument("data", type=PATH, required=False)
@add_output_option("output_path", "The zip file to write.")
@task_option
@add_measure_option(*MEASURES, default=SYNTHETIC)
@click.option("--competition", is_flag=True, help="Write a Codabench competition that hosts DATA, not a submission.")
@click.option("--max-mb", type=click.FloatRange(1), default=300, show_default=True, help="A submission's size limit.")
@pass_settings
def bundle_command(
    data: Path | None,
    output_path: Path,
    task_names: tuple[str, ...],
    measure: str,
    competition: bool,
    max_mb: float,
    settings: Settings,
) -> None:
    """Write a CodaLab submission that includes the synthetic test set of each task in DATA."""
    if data is None and (competition or task_names):
        raise click.UsageError("--competition and --task need DATA.")
    from pgdl_gan.cli.bundle import bundle_competition, bundle_submission
    from pgdl_gan.tasks.layout import find_tasks

    tasks = find_tasks(data, task_names) if data else []
    if competition:
        bundle_competition(tasks, output_path)
    else:
        bundle_submission(tasks, output_path, measure, settings, round(max_mb * 1e6))


@main.command("zoo")
@click.argument("source")
@click.argument("grid_path", type=PATH, metavar="GRID")
@add_output_option(description="The directory for input_data and reference_data.")
@click.option("--name", help="The task's name. [default: the grid file's]")
def zoo_command(source: str, grid_path: Path, output_directory: Path, name: str | None) -> None:
    """Build a task: train GRID's classifiers on SOURCE, which is a TFDS name, an .npz file or an image directory."""
    from pgdl_gan.tasks.zoo.grid import read_grid

    name, grid = name or grid_path.stem, read_grid(grid_path)
    if Path(name).name != name or name.startswith("."):
        raise click.UsageError(f"--name must be a plain directory name, not {name!r}.")
    start_backend()
    from pgdl_gan.tasks.zoo.build import build_task

    build_task(source, grid, output_directory, name)
    click.echo(f"The task {name} is in {output_directory}.")


@main.group("cache")
def cache_group() -> None:
    """Inspect, remove and transfer cached synthetic test sets. ENTRY is a name from `cache list`, or a prefix."""


@cache_group.command("list")
@pass_cache
def list_command(cache: Cache) -> None:
    """List the entries."""
    from pgdl_gan.cli.cache import print_entries

    print_entries(cache)


@cache_group.command("show")
@click.argument("entry")
@pass_cache
def show_command(cache: Cache, entry: str) -> None:
    """Show an entry's sources, quality metrics and recipe."""
    from pgdl_gan.cli.cache import print_entry

    print_entry(cache.get_entry_by_prefix(entry))


@cache_group.command("remove")
@click.argument("prefixes", nargs=-1, metavar="[ENTRY]...")
@click.option("--all", "remove_all", is_flag=True, help="Remove every entry.")
@pass_cache
def remove_command(cache: Cache, prefixes: tuple[str, ...], remove_all: bool) -> None:
    """Remove entries."""
    if bool(prefixes) == remove_all:
        raise click.UsageError("Pass either the entries to remove, or --all.")
    from pgdl_gan.cli.cache import remove_entries

    remove_entries(list(dict.fromkeys(map(cache.get_entry_by_prefix, prefixes))) or cache.list_entries())


@cache_group.command("export")
@click.argument("prefixes", nargs=-1, metavar="[ENTRY]...")
@add_output_option("output_path", "The zip file to write.")
@pass_cache
def export_command(cache: Cache, prefixes: tuple[str, ...], output_path: Path) -> None:
    """Export entries, by default all finished ones, with their generators."""
    from pgdl_gan.cli.cache import export_entries

    entries = list(map(cache.get_entry_by_prefix, prefixes))
    export_entries(entries or [entry for entry in cache.list_entries() if entry.file.exists()], output_path)


@cache_group.command("import")
@click.argument("path", type=PATH, metavar="FILE")
@click.option("--data", help="For an .npz: its training set, as `train` takes it.")
@task_option
@pass_dataset_options
@pass_cache
def import_command(
    cache: Cache, path: Path, data: str | None, task_names: tuple[str, ...], dataset_options: DatasetOptions
) -> None:
    """Import the output of `cache export`, or an .npz of `images` and `labels` from any other generator."""
    if not path.is_file():
        raise PgdlError(f"There is no file {path}.")
    from pgdl_gan.cli.cache import import_export_file, import_sample_file

    if data:
        import_sample_file(cache, path, data, task_names, dataset_options)
    else:
        import_export_file(cache, path)


@cache_group.command("sample")
@click.argument("entry")
@add_output_option("output_path", "The .npz file to write, or a .png with a row for each class.")
@click.option(
    "--count", type=click.IntRange(1, 1_000_000), help="The sample count. [default: 1000; for a .png, 16 per class]"
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The random seed.")
@pass_cache
def sample_command(cache: Cache, entry: str, output_path: Path, count: int | None, seed: int) -> None:
    """Draw new samples from an entry's generator, with balanced classes."""
    from pgdl_gan.cli.cache import write_samples

    write_samples(cache.get_entry_by_prefix(entry), output_path, count, seed)
