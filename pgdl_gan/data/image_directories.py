"""Reads a directory with one subdirectory per class, as `keras.utils.image_dataset_from_directory` does."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from pgdl_gan.data.image_files import PIL_MODES, is_color_image, iter_image_batches
from pgdl_gan.data.images import ResizeOptions
from pgdl_gan.portable.data.examples import Batch, check_size
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import list_visible_files

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
ANNOTATIONS_FILE = "val_annotations.txt"
"""Tiny ImageNet stores its validation images in one directory, and their classes in this file."""

LabelledFiles = list[tuple[str, str]]
"""Pairs of a path and a class name."""


def _list_subdirectories(root: Path) -> list[Path]:
    return [path for path in list_visible_files(root) if path.is_dir()]


def _iter_image_paths(directory: Path) -> Iterator[str]:
    for parent, directories, names in os.walk(directory):
        directories[:] = sorted(name for name in directories if not name.startswith(".") and name != "__MACOSX")
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(SUFFIXES):
                yield os.path.join(parent, name)


def _list_labelled_files(directory: Path) -> LabelledFiles:
    if (directory / ANNOTATIONS_FILE).is_file():
        lines = [line.split() for line in (directory / ANNOTATIONS_FILE).read_text("utf-8-sig").splitlines()]
        return [(str(directory / "images" / Path(line[0]).name), line[1]) for line in lines if len(line) > 1]
    return [(path, child.name) for child in _list_subdirectories(directory) for path in _iter_image_paths(child)]


def _find_split_directory(root: Path, split: str) -> Path | None:
    """Return the first subdirectory named after `split` that holds classes. A class named "train" holds none."""
    children = {path.name.lower(): path for path in _list_subdirectories(root)}
    candidates = (children[name] for name in SPLIT_NAMES[split] if name in children)
    return next(
        (path for path in candidates if len(_list_subdirectories(path)) > 1 or (path / ANNOTATIONS_FILE).is_file()),
        None,
    )


class ImageDirectory:
    """The splits, class names and files under `root`."""

    def __init__(self, root: Path) -> None:
        while (
            len(children := _list_subdirectories(root)) == 1
            and not _find_split_directory(root, "train")
            and _list_subdirectories(children[0])
        ):
            root = children[0]  # extracting an archive adds such a level
        self.directories = {"train": _find_split_directory(root, "train") or root}
        if self.directories["train"] != root and (test_directory := _find_split_directory(root, "test")):
            self.directories["test"] = test_directory
        self.class_names = [path.name for path in _list_subdirectories(self.directories["train"])]
        self.files = {split: _list_labelled_files(directory) for split, directory in self.directories.items()}
        if not self.files["train"]:
            raise PgdlError(f"{root} has no images in class subdirectories, such as {root / 'cat' / '1.jpg'}.")

    def iter_batches(self, split: str, resize_options: ResizeOptions) -> Iterator[Batch]:
        """Yield the images of `split`. Without `resize_options.channels`, all are RGB if any file in any split is."""
        files, class_indices = self.files[split], {name: index for index, name in enumerate(self.class_names)}
        check_size(len(files), 1, str(self.directories[split]))
        if unknown_names := {name for _, name in files} - class_indices.keys():
            raise PgdlError(
                f"{self.directories[split]} has the class {min(unknown_names)!r}, which "
                f"{self.directories['train']} lacks."
            )
        all_paths = (path for split_files in self.files.values() for path, _ in split_files)
        channels = resize_options.channels or (3 if any(map(is_color_image, all_paths)) else 1)
        if channels not in PIL_MODES:
            raise PgdlError(f"The model takes {channels} channels, and image files have 1, 3 or 4.")
        first_size, remaining_files = None, iter(files)
        for images in iter_image_batches([path for path, _ in files], channels, resize_options):
            batch_files = list(itertools.islice(remaining_files, len(images)))
            first_size = first_size or images.shape[1:3]
            if images.shape[1:3] != first_size:
                raise PgdlError(
                    f"{batch_files[0][0]} is {images.shape[1:3]} pixels and {files[0][0]} is {first_size}. "
                    "Set `size` (--size) to resize all images to one size."
                )
            yield images, [class_indices[name] for _, name in batch_files]
