"""A run: a directory with one training's record, checkpoints, log and scores."""

import fcntl
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from seld_data.cache import Cache, open_cache
from seld_data.corpus.classes import has_placeholder_names, make_placeholder_names
from seld_data.errors import SeldError
from seld_data.features import Variant
from seld_data.settings import Settings, flatten_settings
from seld_data.storage import saved_model
from seld_data.storage.files import check_format_version, read_json, write_json
from seld_data.storage.fingerprint_files import write_fingerprint_file
from seld_data.storage.paths import PathCodec
from seld_data.units import FORMATS
from seld_trainer.migrations.run_records import find_moved_cache, migrate_run_record
from seld_trainer.recipes.recipe import Recipe

VERSION = 3
RECORD = "run.json"


class RunConflictError(SeldError):
    """The run directory is in use by another job or experiment."""


@dataclass(frozen=True)
class Lineage:
    """The audio that a run's weights were trained or validated on, including that of its initial weights."""

    audio: list[str] = field(default_factory=list)  # file digests
    names: dict[str, list[str]] = field(default_factory=dict)  # recording names, by format
    chosen_on_test: bool = False  # whether a checkpoint was chosen on a test fold


@dataclass(frozen=True, repr=False)
class Run:
    """A planned, unfinished or finished training. It is path-like, and accepted wherever its directory is."""

    path: Path
    recipe: Recipe
    format: str
    seed: int
    classes: list[str]
    distance: bool  # whether the network predicts it
    cache: str
    variants: dict[str, Variant]
    training: list[str]
    validation: list[str]
    data: str  # a hash of every array that training and validation read
    lineage: Lineage = field(default_factory=Lineage)
    init: str = ""  # the digest of the initial weights
    code: dict[str, str] = field(default_factory=dict)  # the digest of each custom class
    readings: list[Settings] = field(default_factory=list)  # distinct audio settings, such as the channel order
    software: dict[str, str] = field(default_factory=dict)
    frozen_classes: list[str] = field(default_factory=list)  # kept from the initial weights, with no training example
    unlearned_classes: list[str] = field(default_factory=list)  # without a training example, and not frozen
    classes_without_distance: list[str] = field(default_factory=list)  # whose distance output is not trained
    fingerprints: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)  # set only by `plan_run`

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.recipe.name}, {self.format}, seed {self.seed}>"

    @property
    def is_saved(self) -> bool:
        """Whether `path` is a saved model, which has the run's record and best weights but nothing else."""
        return saved_model.is_saved_model(self.path)

    @property
    def best(self) -> Path:
        """The checkpoint that is scored."""
        return self.path / (saved_model.WEIGHTS_FILE if self.is_saved else "best.pt")

    @property
    def last(self) -> Path:
        """The state that an unfinished training resumes from."""
        return self.path / "last.pt"

    @property
    def fingerprints_path(self) -> Path:
        """The file of audio fingerprints of the lineage."""
        return self.path / "sounds.npz"

    @property
    def progress(self) -> dict[str, Any]:
        """The "log" with a row for each validation, the "losses" between them, and whether training has "finished"."""
        path = self.path / "progress.json"
        return read_json(path) if path.is_file() else {"log": [], "finished": self.is_saved}

    @property
    def default_metrics_year(self) -> str:
        return "2025" if self.format == "stereo" and self.distance else "2023"

    def read_fingerprint_bytes(self) -> bytes:
        """The content of `fingerprints_path`, or b"" if the run has no fingerprints."""
        if self.is_saved:
            return saved_model.read_embedded_fingerprints(self.best)
        return self.fingerprints_path.read_bytes() if self.fingerprints_path.is_file() else b""

    def list_differences(self, other: "Run") -> list[str]:
        """Describe what makes `other` a different experiment. The cache's path and store are ignored."""

        def get_experiment_identity(run: Run) -> Settings:
            identity = flatten_settings(run.recipe.to_flat_dict())
            identity |= {"format": run.format, "seed": run.seed, "data": run.data, "init": run.init}
            identity |= {f"the code of {name}": run.code[name] for name in self.code.keys() & other.code.keys()}
            identity["frozen classes"] = run.frozen_classes
            ignored = ["tensorboard", "keep_classes", "estimate_statistics", *{*FORMATS} - {run.format}]
            return identity | dict.fromkeys(ignored)

        old, new = get_experiment_identity(self), get_experiment_identity(other)
        return [f"{key} {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]

    def to_record(self) -> dict[str, Any]:
        """The content of run.json."""
        fields = {key: value for key, value in vars(self).items() if key not in ("path", "fingerprints")}
        fields["recipe"] = self.recipe.to_flat_dict()
        fields["variants"] = {name: variant.to_record() for name, variant in self.variants.items()}
        fields["lineage"] = asdict(self.lineage)
        fields["cache"] = PathCodec(self.path).encode(self.cache)
        return {"version": VERSION} | fields

    def is_training_corpus(self, cache: Cache) -> bool:
        """Whether the cache lists the audio that the run was trained on."""
        digests = set(self.lineage.audio)
        match_count = sum(cache.get_source_digest(recording, "audio") in digests for recording in cache.recordings)
        return match_count >= len(self.training)

    def get_label_classes(self, cache: Cache) -> Sequence[str]:
        """The names of the cache's class indices. The run's placeholder names replace an assumed list."""
        is_unnamed = cache.index.listed.classes_assumed and has_placeholder_names(self.classes)
        return make_placeholder_names(len(cache.classes)) if is_unnamed else cache.classes

    def open_cache(self, path: Path | str | None = None, check_sources: bool = True) -> Cache:
        """The run's cache, or the one at `path`, with the run's training variants selected."""
        if self.is_saved and not path:
            raise SeldError(f'{self.path} is a saved model, which has no cache. Name one with `cache="DIR"`.')
        cache = open_cache(path or self.cache, self.format, check_sources=check_sources)
        stores = {variant.key: variant.store for variant in cache.list_variants()}
        for variant in self.variants.values():
            cache.select_variant(replace(variant, store=stores.get(variant.key, variant.store)))
        differs = cache.index.ambiguous_metadata or self.readings != list_audio_read_settings(cache, self.training)
        if self.readings and differs and self.is_training_corpus(cache):
            if len(self.readings) > 1:
                raise SeldError(
                    f"The channel order of some recordings in {cache.root} has changed since {self.path} was trained "
                    "on them. Train it again."
                )
            cache.override_source_metadata(self.readings[0])
        return cache


def list_audio_read_settings(cache: Cache, recordings: list[str]) -> list[Settings]:
    """The distinct audio settings of `recordings`, ignoring any that the cache does not list."""
    metadata = {cache.entries[recording].metadata for recording in recordings if recording in cache.entries}
    distinct = {str(settings := item.get_key_settings("audio", cache.format)): settings for item in metadata}
    return [distinct[key] for key in sorted(distinct)]


def open_run(path: str | os.PathLike[str]) -> Run:
    """Read a run's record. Nothing is written, and no code that the record references is imported.

    Args:
        path: The run directory, or a model that was saved from a run: its directory or hf://owner/name.
    """
    if run := open_run_if_trained(path):
        return run
    raise SeldError(
        f"{path} is the pretrained detector, which has no training record. Write its predictions with "
        "`seldkit.predict`, and use that directory."
    )


def open_run_if_trained(path: str | os.PathLike[str]) -> Run | None:
    """Like `open_run`, but return None for a saved pretrained detector."""
    directory = saved_model.resolve_model_path(path)
    if saved_model.is_saved_model(directory):
        read_saved_config(directory)
        record = saved_model.read_embedded_run_record(directory / saved_model.WEIGHTS_FILE)
        return parse_run_record(directory, record) if record else None
    if not (directory / RECORD).is_file():
        raise SeldError(
            f"{directory} is not a run: it has no {RECORD}. Create one with `seldkit.train`, which also imports "
            "published weights with `init='WEIGHTS', steps=0`."
        )
    return parse_run_record(directory, read_json(directory / RECORD, VERSION))


def read_saved_config(directory: Path) -> dict[str, Any]:
    """Return a saved model's `ModelConfig` as JSON values."""
    path = directory / saved_model.CONFIG_FILE
    if not isinstance(config := read_json(path), dict) or not {"version", "model"} <= config.keys():
        raise SeldError(f"{path} is not the configuration of a model that `seldkit.save` wrote.")
    check_format_version(path, config["version"], saved_model.VERSION)
    return config["model"]


def parse_run_record(directory: Path, record: dict[str, Any]) -> Run:
    try:
        fields = {key: value for key, value in migrate_run_record(record).items() if key != "version"}
        fields["recipe"] = Recipe.from_flat_dict(fields["recipe"])
        fields["variants"] = {name: Variant.from_record(variant) for name, variant in fields["variants"].items()}
        fields["lineage"] = Lineage(**fields["lineage"])
        fields["cache"] = PathCodec(directory).decode(fields["cache"])
        if record["version"] < 3:
            fields["cache"] = find_moved_cache(Path(fields["cache"]), directory, fields["lineage"].audio)
        return Run(path=directory, **fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise SeldError(f"The record of {directory} is damaged ({error!r}). Restore its {RECORD}.") from None


def read_stored_recipes(directories: Iterable[Path]) -> Iterator[Recipe]:
    """Yield the recipe of each directory that contains a readable run."""
    for directory in sorted(directories):
        with suppress(SeldError):
            yield open_run(directory).recipe


@contextmanager
def lock_run_directory(run: Run) -> Iterator[None]:
    """Lock the run directory and write its record. The directory must be new or contain the same experiment."""
    if not (run.path / RECORD).is_file() and any(not path.name.startswith(".") for path in run.path.glob("*")):
        raise SeldError(f"{run.path} holds files and is not a run. Choose another `out=...`.")
    run.path.mkdir(parents=True, exist_ok=True)
    with (run.path / ".lock").open("w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunConflictError(
                    f"Another job is training {run.path}. Wait for it, or choose another `out=...`."
                ) from None
        if (run.path / RECORD).is_file():
            existing = open_run(run.path)
            if changes := existing.list_differences(run):
                raise RunConflictError(
                    f"{run.path} contains a run with other settings ({'; '.join(changes)}). "
                    "Choose another `out=...`, or delete that run."
                )
            run = replace(run, software=existing.software, code=existing.code)
        write_json(run.path / RECORD, run.to_record())
        if not run.fingerprints_path.exists():
            write_fingerprint_file(run.fingerprints_path, run.fingerprints)
        yield


def get_software_versions() -> dict[str, str]:
    """The versions of the main packages, and the commit if seldkit runs from a checkout."""
    versions = {}
    for package in ("seldkit", "torch", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    checkout = Path(__file__).parents[3]
    with suppress(OSError, subprocess.CalledProcessError):
        if (checkout / ".git").exists():
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
            versions["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return versions
