"""Writes synthetic scenes as a corpus in STARSS's layout. Each scene depends only on its config and index."""

import io
import itertools
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import soundfile

from seld_data.corpus.classes import CLASSES_FILE, find_class_lists, format_classes_file
from seld_data.corpus.dry_sounds import find_shared_sounds, get_sound_digest, make_sound_id
from seld_data.corpus.metadata import METADATA_FILE, read_directory_metadata
from seld_data.corpus.source_files import DiscoveredFile, find_files
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.events import format_dcase_csv
from seld_data.provenance import Provenance, hash_file_xxh3, hash_json
from seld_data.storage.files import read_json
from seld_data.storage.protected_writer import ProtectedWriter
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.executor import Executor
from seld_pipeline.synth.config import SynthesisConfig
from seld_pipeline.synth.rooms import MeasuredRoom, Room, get_shoebox, read_impulse_response_table
from seld_pipeline.synth.scenes import render_scene
from seld_pipeline.synth.sofa import read_sofa
from seld_pipeline.synth.sounds import SoundBank, read_sound_start

OUTPUT_KIND = "synthetic scenes"
_VERSION = 1
_DEFAULT_VARY = 5.0
_SOUNDS_PER_TASK = 64
_UNHASHED_VALUES = {"vary": 0, "format": None}  # options with these values are omitted from a fold's fingerprint


def get_scene_path(out: Path, config: SynthesisConfig, kind: str, name: str) -> Path:
    """The file of a scene. `kind` is a format, "metadata" or "video"."""
    suffix = {"metadata": "csv", "video": "mp4"}.get(kind, "wav")
    return out / f"{kind}_dev" / f"dev-{config.split}-synth" / f"{name}.{suffix}"


@dataclass(frozen=True)
class _OutputTarget:
    out: Path
    force: bool
    provenance: Provenance
    invocation_id: str  # limits a worker's cached writer to one invocation


@lru_cache(1)
def _get_writer(target: _OutputTarget) -> ProtectedWriter:
    """Cached, because a writer reads the directory's ledger once, which is too slow to repeat for each scene."""
    return ProtectedWriter(OUTPUT_KIND, target.force, target.out)


def _write_scene(
    bank: SoundBank, target: _OutputTarget, config: SynthesisConfig, index: int, name: str, room: int | Room
) -> None:
    """`room` may be the index of a simulated room. The labels are written last, and mark the scene as complete."""
    out, writer = target.out, _get_writer(target)
    if isinstance(room, int):
        room = get_shoebox((config.seed, config.fold, room, 1), config.longest_decay, config.formats)
    audio, events = render_scene(np.random.default_rng([config.seed, config.fold, index]), room, bank, config)
    audio *= 2**15
    audio = np.rint(audio, out=audio).astype(np.int16)  # libsndfile's conversion is slower
    for format, channels in zip(room.formats, np.split(audio, len(room.formats)), strict=True):
        if format in config.formats:
            wav = io.BytesIO()  # libsndfile does not report the cause of a failed write to a file
            soundfile.write(wav, np.column_stack([*channels]), SAMPLE_RATE, "PCM_16", format="WAV")
            with writer.write_file(get_scene_path(out, config, format, name), target.provenance) as temporary_path:
                temporary_path.write_bytes(wav.getvalue())
    labels = format_dcase_csv(events, "labels-2024" if room.has_distance else "labels-2022")
    writer.write_text(get_scene_path(out, config, "metadata", name), labels, target.provenance)


def _get_fold_record_path(out: Path, fold: int | str) -> Path:
    return out / f"synth-fold{fold}.json"


def _reject_foreign_corpus(out: Path, classes: Sequence[str]) -> None:
    """`force` does not override this: a new class list would change the meaning of the other corpus's labels."""

    def is_foreign_corpus_file(file: DiscoveredFile) -> bool:
        in_scene_directory = re.fullmatch(r"\w+_dev/dev-\w+-synth", "/".join(file.directories))
        if in_scene_directory and _get_fold_record_path(out, file.parse_number_after("fold")).exists():
            return False
        return file.kind == "audio" or (file.kind == "labels" and "metadata" in "".join(file.directories).lower())

    if file := next(filter(is_foreign_corpus_file, find_files(out)), None):
        raise SeldError(f"{out} contains another corpus ({file.path}). Choose a new `out=...`; both can be sources.")
    for path, listed_classes in find_class_lists(out).items():
        if listed_classes != tuple(classes):
            raise SeldError(f"{path} lists other classes than the sounds have. Choose another `out=...`.")


def _make_sound_ids(files: Sequence[str]) -> dict[str, str]:
    return {file: make_sound_id(read_sound_start(file), hash_file_xxh3(file)) for file in files}


def _validate_sounds(files: Sequence[str], executor: Executor) -> dict[str, str]:
    """Raise SeldError for the first invalid file, before any scene is written. Returns the sound id of each file."""
    batches = {batch[0]: batch for batch in itertools.batched(files, _SOUNDS_PER_TASK)}
    tasks = {key: partial(_make_sound_ids, batch) for key, batch in batches.items()}
    counts = {key: len(batch) for key, batch in batches.items()}
    sound_ids: dict[str, str] = {}
    for result in executor.run_tasks(tasks, "sounds", "file", unit_counts=counts).values():
        if isinstance(result, SeldError):
            raise result
        sound_ids |= result
    return sound_ids


def _reject_sounds_of_other_splits(out: Path, config: SynthesisConfig, sound_ids: Mapping[str, str]) -> None:
    """Raise if a fold of another split used any of these sounds. `sound_ids` is keyed by file."""
    for record in sorted({*out.glob(_get_fold_record_path(out, "*").name)} - {_get_fold_record_path(out, config.fold)}):
        other = read_json(record, _VERSION)
        used = other.get("sounds", ()) if other.get("split") != config.split else ()
        shared_ids = {*find_shared_sounds(sound_ids.values(), used)}
        if shared := [file for file, sound_id in sound_ids.items() if sound_id in shared_ids]:
            raise SeldError(
                f"Fold {other['fold']} of {out} is in the {other['split']} split, and uses the same sounds as "
                f"{format_truncated_list(shared)}. Use separate sounds for {config.split}."
            )


def _write_fold_record(
    out: Path, config: SynthesisConfig, inputs_hash: str, sounds: Iterable[str], writer: ProtectedWriter
) -> str:
    """Record the fold's options and sounds, or check them against an existing record. Return their fingerprint."""
    record = _get_fold_record_path(out, config.fold)
    options = {key: value for key, value in asdict(config).items() if (key, value) not in _UNHASHED_VALUES.items()}
    fingerprint = hash_json(_VERSION, inputs_hash, options | {"scenes": None, "responses": None})
    if not record.exists():
        content = {
            "version": _VERSION,
            "fingerprint": fingerprint,
            **asdict(config),
            "responses": str(config.responses or ""),
            "sounds": sorted(sounds),
        }
        writer.write_text(record, json.dumps(content, indent=1) + "\n")
    elif read_json(record, _VERSION).get("fingerprint") != fingerprint:
        raise SeldError(
            f"{out} already has a fold {config.fold} with different sounds or options. Choose another `out=...` or "
            f"`fold=...`, or use the sounds and options in {record.name}."
        )
    return fingerprint


def _write_metadata(
    out: Path, config: SynthesisConfig, classes: Sequence[str], formats: Sequence[str], writer: ProtectedWriter
) -> None:
    """Write the class list at the root and beside the labels, and the split if the fold number implies another."""
    directories = [get_scene_path(out, config, kind, "any").parent for kind in ("metadata", *formats)]
    for directory in (out, directories[0]):
        if not (directory / CLASSES_FILE).exists():
            writer.write_text(directory / CLASSES_FILE, format_classes_file(classes))
    if config.fold == 4 and config.split != "test":  # fold 4 is STARSS's test fold
        for directory in directories:
            if "split" not in read_directory_metadata(directory):
                writer.write_text(directory / METADATA_FILE, f'split = "{config.split}"\n')


def synthesize_corpus(
    bank: SoundBank, out: Path, config: SynthesisConfig, executor: Executor, force: bool = False
) -> int:
    """Write the scenes that `out` lacks, and return their count. `force` allows overwriting modified files."""
    out, writer = out.absolute(), ProtectedWriter(OUTPUT_KIND, force, out)
    if out.exists():
        _reject_foreign_corpus(out, bank.classes)
    get_array_backend("cpu")  # imported before the workers are forked
    sound_ids = _validate_sounds(list(itertools.chain(*bank.files.values())), executor)
    _reject_sounds_of_other_splits(out, config, sound_ids)
    sounds = {label: [get_sound_digest(sound_ids[file]) for file in files] for label, files in bank.files.items()}
    measured: Sequence[MeasuredRoom] = []
    if path := config.responses:
        measured = [read_sofa(path)] if path.suffix.lower() == ".sofa" else read_impulse_response_table(path)
    responses = [[room.points.tolist(), [*map(hash_file_xxh3, itertools.chain(*room.files))]] for room in measured]
    if not (formats := [format for format in config.formats if not measured or format in measured[0].formats]):
        raise SeldError(f"{config.responses} has no {config.format} responses. Omit `format=...`.")
    vary, record = config.vary, _get_fold_record_path(out, config.fold)
    if vary is None:  # an existing fold keeps its value
        vary = read_json(record, _VERSION).get("vary", 0) if record.exists() else _DEFAULT_VARY
    config = replace(config, vary=float(vary))
    fingerprint = _write_fold_record(out, config, hash_json(sounds, responses), sound_ids.values(), writer)
    _write_metadata(out, config, bank.classes, formats, writer)
    target = _OutputTarget(out, force, Provenance(settings=fingerprint), uuid.uuid4().hex)
    rooms: Sequence[int | MeasuredRoom] = measured or range(config.rooms)
    tasks = {}
    for index in range(config.scenes):
        mix, room = divmod(index, len(rooms))
        name = f"fold{config.fold}_room{config.fold * 1000 + room + 1}_mix{mix + 1:03d}"
        if not get_scene_path(out, config, "metadata", name).exists():
            tasks[name] = partial(_write_scene, bank, target, config, index, name, rooms[room])
    if failures := [error for error in executor.run_tasks(tasks, "scenes", "scene").values() if error]:
        raise SeldError(f"{format_count(len(failures), 'scene')} could not be written: {failures[0]}")
    return len(tasks)
