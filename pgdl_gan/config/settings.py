"""The user's settings, from arguments or else from the environment."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json

DEFAULT_BUDGET_SECONDS = 20 * 60.0
_SECONDS_BY_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TERM_PATTERN = r"(\d+(?:\.\d*)?|\.\d+)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"


def parse_budget(text: str | float) -> float:
    """Return the seconds in `90`, `90s`, `20m`, `1.5h` or `1h30m`."""
    normalized = re.sub(r"^([\d.]+)$", r"\1s", str(text).strip().lower())
    terms = re.findall(_TERM_PATTERN, normalized) if re.fullmatch(f"(?:{_TERM_PATTERN})+", normalized) else []
    seconds = sum(float(number) * _SECONDS_BY_UNIT[unit[0]] for number, unit in terms)
    if not 1 <= seconds <= 365 * _SECONDS_BY_UNIT["d"]:
        raise PgdlError(f"`budget` must be a duration from a second to a year, such as 90s or 1h30m, not {text!r}.")
    return seconds


@dataclass(frozen=True)
class Settings:
    cache: Path
    recipe: dict[str, Any] = field(default_factory=dict)
    """A preset's name under "base", with overrides. Empty selects the default."""
    budget: float | None = None
    """Seconds. None accepts a cached test set of any budget, unless its GAN was undertrained."""

    def remove_backbone(self) -> Settings:
        """Return these settings without a pretrained backbone. The competition allows no external data."""
        return replace(self, recipe=self.recipe | {"backbone": ""}) if self.recipe.get("backbone") else self


def load_settings(
    cache: str | Path | None = None,
    recipe: str | dict[str, Any] | None = None,
    budget: str | float | None = None,
    seed: int | None = None,
    backbone: str | Path | None = None,
) -> Settings:
    """Return the settings. An argument overrides the environment, and `seed` and `backbone` override the recipe."""
    import platformdirs

    cache = cache or os.environ.get("PGDL_GAN_CACHE") or platformdirs.user_cache_dir("pgdl-gan")
    recipe = recipe or os.environ.get("PGDL_GAN_RECIPE", "").strip() or {}
    budget = os.environ.get("PGDL_GAN_BUDGET") or None if budget is None else budget
    if isinstance(recipe, str):
        recipe = read_json(Path(recipe).expanduser()) if recipe.lower().endswith(".json") else {"base": recipe.lower()}
    if backbone:
        directory = Path(backbone).expanduser()
        recipe = recipe | {"backbone": str(directory.absolute() if directory.is_dir() else backbone)}
    elif backbone == "" and recipe.get("backbone"):
        recipe = recipe | {"backbone": ""}
    if seed is not None and seed != recipe.get("seed", 0):
        recipe = recipe | {"seed": seed}
    return Settings(Path(cache).expanduser().absolute(), recipe, None if budget is None else parse_budget(budget))
