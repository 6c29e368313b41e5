"""Reproducible zip files that contain this package."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

from pgdl_gan.portable.archive import create_zip_member

Files = dict[str, bytes | Path]

VENDORED_LIBRARIES = ("filelock", "marshmallow", "platformdirs")
"""The libraries needed to build a synthetic test set, apart from TensorFlow's own dependencies."""
_DISTRIBUTIONS = {"yaml": "PyYAML"}
"""The distribution name, where it differs from the import name."""


def _collect_sources(package: str, prefix: str) -> Files:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    root = Path(spec.origin).parent
    paths = [*root.rglob("*.py"), *root.rglob("*.json")]
    return {f"{prefix}{package}/{path.relative_to(root).as_posix()}": path for path in paths}


def collect_package_files(libraries: Iterable[str]) -> Files:
    """Return the files of pgdl_gan and, in vendor/, those of the pure Python `libraries` with their licences."""
    files = _collect_sources("pgdl_gan", "")
    for library in libraries:
        files |= _collect_sources(library, "vendor/")
        for file in importlib.metadata.files(_DISTRIBUTIONS.get(library, library)) or ():
            if file.name.startswith("LICENSE"):
                files[f"vendor/{library}/{file.name}"] = file.read_binary()
    return files


def prefix_paths(directory: str, files: Mapping[str, bytes | Path]) -> Files:
    return {f"{directory}/{name}": content for name, content in files.items()}


def write_zip(file: IO[bytes], files: Mapping[str, bytes | Path], compress: bool = True) -> None:
    with zipfile.ZipFile(file, "w") as container:
        for name, content in sorted(files.items()):
            member = create_zip_member(name, compress)
            if isinstance(content, bytes):
                container.writestr(member, content)
                continue
            member.file_size = content.stat().st_size
            with content.open("rb") as source, container.open(member, "w") as target:
                shutil.copyfileobj(source, target, 2**20)
