"""Scoring runs on a split of their cache, through the prediction files that they write."""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from seld_data.cache import Cache
from seld_data.corpus.classes import CLASSES_FILE, format_classes_file, match_predicted_classes
from seld_data.corpus.recordings import get_room_names
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.events.reading import read_predictions
from seld_data.events.table import format_dcase_csv
from seld_data.progress import create_progress_bar
from seld_data.provenance import Provenance, hash_json
from seld_data.settings import Settings
from seld_data.storage.paths import PathCodec
from seld_data.storage.protected_writer import PREDICTIONS, ProtectedWriter
from seld_data.units import LABEL_HOP
from seld_trainer.migrations.results import move_format_1_results
from seld_trainer.runs.leaks import list_labeled_recordings, require_held_out_recordings
from seld_trainer.runs.record import Run
from seld_trainer.runs.results import build_provenance, remove_evaluation_results
from seld_trainer.runs.splits import warn_missing_video
from seld_trainer.runs.trusted_code import hash_current_code, require_trusted_code
from seld_trainer.scoring.scores import Scores

log = logging.getLogger("seldkit")


@dataclass
class Evaluation:
    """One run, or an ensemble, on one split. Results in `directory` are reused until their inputs change."""

    runs: Sequence[Run]
    split: str = "test"
    settings: Settings | None = None  # inference settings, such as {"threshold": 0.4}
    cache_path: Path | None = None  # overrides the cache that the runs record
    out: Path | None = None  # overrides the directory within the first run
    trust_code: bool = False
    force: bool = False  # overwrite edited results
    device: str = "auto"

    def __post_init__(self) -> None:
        self.caches = [run.open_cache(self.cache_path) for run in self.runs]
        first = self.runs[0]
        mismatched = [
            run for run, cache in zip(self.runs, self.caches, strict=True) if not run.is_training_corpus(cache)
        ]
        if mismatched and not self.cache_path:
            raise SeldError(
                f"{mismatched[0].cache} no longer lists the recordings that {mismatched[0].path} was trained on. "
                'Repeat `seldkit.cache_features` for that corpus or, to score the listed one, pass `cache="DIR"`.'
            )
        self._class_indices, self._class_remarks = match_predicted_classes(
            first.classes, self.cache.classes, first.path, self.cache.root
        )
        held_out = self.split == "val" and first not in mismatched
        self.recordings = first.validation if held_out else list_labeled_recordings(self.cache, self.split)
        if not self.recordings:
            raise SeldError(f"{first.path} held no recordings out for validation.")
        other_runs = [[run.path.resolve().name, run.data, run.seed] for run in self.runs[1:]]
        sources = [*map(PathCodec(first.path).encode, self.cache.sources)]
        parts = [
            f"ensemble-{hash_json(other_runs)[:8]}" if other_runs else "",
            f"corpus-{hash_json(sources)[:8]}" if mismatched else "",
            self.split if self.split != "test" else "",
            f"set-{hash_json(self.settings)[:8]}" if self.settings else "",
        ]
        self.directory = self.out or first.path.joinpath("-".join(filter(None, parts)))
        self.is_kept = bool(self.out) or (os.access(first.path, os.W_OK) and not first.is_saved)
        if not self.is_kept and not self.is_current():
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="seldkit-")
            self.directory = Path(self._temporary_directory.name)

    @property
    def cache(self) -> Cache:
        return self.caches[0]

    @cached_property
    def provenance(self) -> Provenance:
        """The provenance of the predictions."""
        pairs = zip(self.runs, self.caches, strict=True)
        data = [cache.hash_array_keys(self.recordings, _list_input_features(run)) for run, cache in pairs]
        if self._class_indices != list(range(len(self.cache.classes))):  # the files have the cache's indices
            data.append(hash_json(self.cache.classes))
        return build_provenance(self.runs, self.settings or {}, data)

    def _get_scores_provenance(self, year: str) -> Provenance:
        """The provenance of the scores: the predictions, the labels and rooms, and the metrics year."""
        labels = self.cache.hash_array_keys(self.recordings, ["labels"]), self._get_room_names()
        settings, data = hash_json(self.provenance.settings, year), hash_json(self.provenance.data, labels)
        return replace(self.provenance, settings=settings, data=data)

    def get_scores_path(self, year: str) -> Path:
        return self.directory / f"scores_{year}.json"

    def is_current(self, year: str | None = None) -> bool:
        """Whether the stored predictions, and the scores for `year` if it is given, are up to date."""
        year = self.runs[0].default_metrics_year if year == "" else year
        if year:
            stored = ProtectedWriter("scores").get_provenance(self.get_scores_path(year))
            if stored != self._get_scores_provenance(year):
                return False
        writer = ProtectedWriter(PREDICTIONS)
        return all(writer.get_provenance(file) == self.provenance for file in self._list_prediction_files())

    def ensure_predictions(self) -> Path:
        """Return the predictions directory, after recomputing the predictions if they are stale."""
        for run, cache in zip(self.runs, self.caches, strict=True):
            require_held_out_recordings(run, cache, self.recordings, self.split)
            if not run.progress["finished"]:
                log.warning(f"{run.path} has not finished training; this is its best checkpoint so far.")
            warn_missing_video(cache, run.recipe, self.recordings, "are scored with zeros as visual features")
        if not self.is_current():
            self._write_predictions()
        for run in self.runs:
            code = hash_current_code(run)
            if changed := format_truncated_list(name for name in run.code if run.code[name] != code[name]):
                log.warning(f"These results are of {changed} as edited since {run.path} was trained.")
        return self.directory / "predictions"

    def compute_scores(self, year: str = "") -> Scores:
        """Score with the metrics of `year`, by default the run's, and write the result to `get_scores_path`."""
        year = year or self.runs[0].default_metrics_year
        log.info(
            f"Scoring {format_count(len(self.recordings), f'{self.split} recording')} "
            f"of {format_truncated_list(self.cache.sources)}."
        )
        cache, audio = self.cache, self.runs[0].recipe.get_audio_features(self.cache.format)[0]
        cache.verify(self.recordings, ["labels"])
        self.ensure_predictions()
        events = read_predictions(self._list_prediction_files(), cache.classes, "frame,class,source,x,y,z,distance_m")
        scores = Scores(
            {recording: cache.labels(recording) for recording in self.recordings},
            dict(zip(self.recordings, events, strict=True)),
            self.runs[0].get_label_classes(cache),
            self._get_room_names(),
            year,
            lengths={r: cache.rows(r, audio) * cache.get_variant(audio).hop // LABEL_HOP for r in self.recordings},
            groups={recording: "/".join(cache.entries[recording].session_key) for recording in self.recordings},
            chosen_on_test=self.provenance.chosen_on_test,
            classes_assumed=cache.index.listed.classes_assumed,
            notes=self._class_remarks,
            predicts_distance=all(run.distance for run in self.runs),
        )
        if self.is_kept:
            text = json.dumps(scores.to_summary(), indent=1) + "\n"
            ProtectedWriter("scores", self.force).write_text(
                self.get_scores_path(year), text, self._get_scores_provenance(year)
            )
        return scores

    def _get_room_names(self) -> dict[str, str]:
        self.cache.require_arrays(self.recordings, ["labels"])
        return get_room_names(self.cache.entries[recording] for recording in self.recordings)

    def _list_prediction_files(self) -> list[Path]:
        return [self.directory / "predictions" / f"{recording}.csv" for recording in self.recordings]

    def _write_predictions(self) -> None:
        for run, cache in zip(self.runs, self.caches, strict=True):
            require_trusted_code(run, self.trust_code)
            cache.verify(self.recordings, _list_input_features(run))
        from seld_trainer.runs.loading import predict_cached_recordings  # imports torch

        predictions = predict_cached_recordings(self.runs, self.caches, self.recordings, self.settings, self.device)
        writer = ProtectedWriter(PREDICTIONS, self.force)
        move_format_1_results(self.directory)
        writer.require_overwritable(self._list_prediction_files())
        remove_evaluation_results(self.directory)
        results = zip(self._list_prediction_files(), predictions, strict=True)
        for file, events in create_progress_bar("predicting", "recording", len(self.recordings), iterable=results):
            writer.write_text(file, format_dcase_csv(events), self.provenance)
        if not self.cache.index.listed.classes_assumed:
            path = self.directory / "predictions" / CLASSES_FILE
            writer.write_text(path, format_classes_file(self.cache.classes), self.provenance)


def _list_input_features(run: Run) -> list[str]:
    return [name for name, variant in run.variants.items() if variant.source != "labels"]
