"""Reading a sweep file into its trials."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from seld_data.cache.index import read_cache_index
from seld_data.devices import validate_device_name
from seld_data.errors import SeldError
from seld_data.metadata_settings import SETTING_NAMES
from seld_data.provenance import hash_json
from seld_data.settings import (
    Constraint,
    Interval,
    Settings,
    coerce_settings,
    flatten_settings,
    read_toml,
    validate_choice,
    validate_values,
)
from seld_data.storage.files import read_json, write_json
from seld_data.units import FORMATS
from seld_trainer.migrations.recipe_revisions import load_recipe_at_revision
from seld_trainer.recipes.recipe import Recipe, read_recipe
from seld_trainer.runs.record import read_stored_recipes
from seld_trainer.train.planning import adapt_recipe_to_init
from seldkit.arguments import DEFAULT_CACHE, METRICS_YEARS, STORES
from seldkit.sweep.grid import expand_sweep_grid

VERSION = 1
_DEFAULTS: Settings = {
    "version": VERSION,
    "out": "",
    "cache": DEFAULT_CACHE,
    "store": "zarr",
    "formats": ["foa"],
    "seeds": [0],
    "models": [],
    "init": "",
    "split": "test",
    "metrics": "",
    "device": "auto",
    "processes": 1,
    "detector_weights": "",
    "resnet_weights": "",
    "tagger_weights": "",
    "corpora": {},
    "set": {},
    "systems": {},
    "slurm": {},
}
_SYSTEM_DEFAULTS: Settings = {"model": "", "init": "", "ensemble": [], "formats": [], "set": {}}
_SLURM_DEFAULTS: Settings = {"shards": 4, "all": [], "features": [], "train": [], "table": []}
_CONSTRAINTS: dict[str, Constraint] = {
    "version": (VERSION,),
    "store": STORES,
    "split": ("test", "val"),
    "metrics": (*METRICS_YEARS, ""),
    "seeds": Interval(0, 2**32 - 1),
    "processes": Interval(1),
    "shards": Interval(1),
}


@dataclass(frozen=True)
class Trial:
    """One seed of one row of the table: a recipe to train, or trials to score together with test-time settings."""

    corpus: str
    system: str
    format: str
    seed: int
    recipe: Recipe | None
    members: tuple[str, ...] = ()
    settings: Settings | None = None
    init: Path | None = None

    def get_run_directory(self, system: str) -> str:
        return f"{self.corpus}/{system}-{self.format}-seed{self.seed}"

    @property
    def name(self) -> str:
        return self.get_run_directory(self.system)


@dataclass(frozen=True)
class Sweep:
    """A parsed sweep file."""

    file: Path
    table: Settings  # the file's content, with defaults filled in and variables expanded
    trials: list[Trial]
    force: bool = False  # whether edited results, and the corpus that a cache lists, may be replaced
    workers: int | None = None  # processes that compute features
    device: str = "auto"  # the file's device, unless overridden

    @property
    def out(self) -> Path:
        return Path(self.table["out"])

    @cached_property
    def cache_paths(self) -> dict[str, Path]:
        """Each corpus has a subdirectory of `cache`, unless `cache` itself already lists it."""
        root = Path(self.table["cache"])
        listed = {frozenset(read_cache_index(root, format).sources) for format in _list_cached_formats(root)}
        return {
            name: root
            if listed == {frozenset(map(os.path.abspath, sources))} and not _list_cached_formats(root / name)
            else root / name
            for name, sources in self.table["corpora"].items()
        }

    def write_config_snapshot(self) -> Path:
        """Write the snapshot that other processes read, so that later edits cannot renumber their trials."""
        path = (self.out / "slurm" / f"sweep-{hash_json(self.table)[:8]}.json").absolute()
        write_json(path, self.table)
        return path


def _list_cached_formats(cache: Path) -> list[str]:
    return [format for format in FORMATS if (cache / format / "index.json").is_file()]


def read_sweep(file: Path, device: str | None = None) -> Sweep:
    """Paths are relative to the working directory. A .json file is a snapshot. `device` overrides the file's."""
    table = read_json(file, VERSION) if file.suffix == ".json" else read_toml(file)
    try:
        table = _DEFAULTS | coerce_settings(table | {"metrics": str(table.get("metrics", ""))}, _DEFAULTS)
        if not all(type(seed) is int for seed in table["seeds"]):
            raise SeldError("seeds must be whole numbers.")
        validate_values(table, _CONSTRAINTS)
        if file.suffix != ".json":
            _expand_path_variables(table)
        table["out"] = table["out"] or f"runs/{file.stem}"
        table["slurm"] = _SLURM_DEFAULTS | coerce_settings(table["slurm"], _SLURM_DEFAULTS, _CONSTRAINTS)
        table["device"] = validate_device_name(table["device"])
        trials = _build_trials(table)
    except SeldError as error:
        raise SeldError(f"{file}: {error}") from None
    if not trials:
        raise SeldError(f"{file} has nothing to run. It needs [corpora], and models or [systems.NAME].")
    return Sweep(file, table, trials, device=validate_device_name(device or table["device"]))


def _expand_path_variables(table: Settings) -> None:
    def expand_path(path: Any) -> str:
        if unset := [name for name in re.findall(r"\$\{(\w+)\}", str(path)) if name not in os.environ]:
            raise SeldError(f"set the environment variable {unset[0]} to a path, or write the path instead.")
        return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], str(path)))

    for key in ("out", "cache", "detector_weights", "resnet_weights", "tagger_weights"):
        table[key] = expand_path(table[key])
    for definition in [table, *table["systems"].values()]:
        if isinstance(definition, dict) and isinstance(definition.get("init"), str):
            definition["init"] = expand_path(definition["init"])
    table["corpora"] = {
        name: [expand_path(path) for path in (paths if isinstance(paths, list) else [paths])]
        for name, paths in table["corpora"].items()
    }


def _build_trials(table: Settings) -> list[Trial]:
    systems = {Path(model).stem: {"model": model} for model in map(str, table["models"])} | table["systems"]
    for name in [*systems, *table["corpora"]]:
        if not re.fullmatch(r"\w[\w+-]*", name) or not isinstance(systems.get(name, {}), dict):
            raise SeldError(f"{name!r} must name a table, using only letters, digits, _, + and -.")
    grids = {name: _expand_system_grid(table, name, definition) for name, definition in systems.items()}
    trials = []
    points = [point for grid in grids.values() for point in grid.items()]
    for corpus, (name, system) in itertools.product(table["corpora"], points):
        members = tuple(point for member in system["ensemble"] for point in grids.get(member, [member]))
        trials += [replace(trial, members=members) for trial in _iter_system_trials(table, corpus, name, system)]
    _require_consistent_source_metadata(trials)
    trained = {trial.name for trial in trials if trial.recipe}
    for trial in trials:
        if missing := [member for member in trial.members if trial.get_run_directory(member) not in trained]:
            raise SeldError(f"the ensemble {trial.system} needs {missing[0]}, which is not trained for {trial.format}.")
    return trials


def _expand_system_grid(table: Settings, name: str, definition: Settings) -> dict[str, Settings]:
    """Return each point of the system's grid by name. Its "common" and "set" settings are flat, and apply in turn."""
    system = _SYSTEM_DEFAULTS | {"init": table["init"]} | coerce_settings(definition, _SYSTEM_DEFAULTS)
    if bool(system["model"]) == bool(system["ensemble"]) or (system["ensemble"] and definition.get("init")):
        raise SeldError(f"the system {name} needs either a model or an ensemble, and only a model takes init.")
    overrides = flatten_settings(system["set"])
    common = flatten_settings(table["set"]) if system["model"] else {}
    common = {key: value for key, value in common.items() if key not in overrides}
    points = expand_sweep_grid(name, common | overrides, read_recipe(system["model"]) if system["model"] else Recipe())

    def apply_grid_point(settings: Settings, point: Settings) -> Settings:
        return {key: point.get(key, value) for key, value in settings.items()}

    return {
        point_name: system | {"common": apply_grid_point(common, point), "set": apply_grid_point(overrides, point)}
        for point_name, point in points.items()
    }


def _iter_system_trials(table: Settings, corpus: str, name: str, system: Settings) -> Iterator[Trial]:
    formats = [validate_choice("formats", format, FORMATS) for format in system["formats"] or table["formats"]]
    combinations = itertools.product(dict.fromkeys(formats), dict.fromkeys(table["seeds"]))
    if not system["model"]:
        yield from (Trial(corpus, name, format, seed, None, settings=system["set"]) for format, seed in combinations)
        return
    existing = [path for format in FORMATS for path in Path(table["out"], corpus).glob(f"{name}-{format}-seed[0-9]*")]
    base = load_recipe_at_revision(system["model"], read_stored_recipes(existing), system["common"], system["set"])
    for format, seed in combinations:
        recipe, init = base, None
        if system["init"]:
            init = Path(system["init"].replace("{format}", format).replace("{seed}", str(seed)))
            recipe = adapt_recipe_to_init(base, init).apply_overrides(system["common"]).apply_overrides(system["set"])
        recipe.validate_settings(format)
        yield Trial(corpus, name, format, seed, recipe, init=init)


def _require_consistent_source_metadata(trials: list[Trial]) -> None:
    """A cache stores source metadata, so a system that sets none would inherit another system's."""
    for key in SETTING_NAMES:
        states = {t.system: key in t.recipe.inputs.feature_settings for t in trials if t.recipe}
        if len({*states.values()}) > 1:
            raise SeldError(
                f"{key} is source metadata, and {max(states, key=states.__getitem__)} states it but "
                f"{min(states, key=states.__getitem__)} does not. State it for every system, under [set]."
            )
