"""Builds recordings from directories, and determines the split and format of each.

A declaration in a seldkit.toml takes precedence. Without one, the evidence from names and folds must agree.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from seld_data.corpus.metadata import MetadataFileReader, SourceMetadata, merge_metadata
from seld_data.corpus.path_inference import (
    is_split_name,
    make_conflicting_evidence_error,
    parse_format_names,
    parse_split_names,
    resolve_unique_value,
)
from seld_data.corpus.recordings import Recording
from seld_data.corpus.shared_labels import assign_shared_label_tables
from seld_data.corpus.source_files import DiscoveredFile, RecordingFiles, group_by_recording, list_files
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.settings import Settings
from seld_data.units import FORMATS

_STARSS_FOLDS = {"1": "train", "2": "train", "3": "train", "4": "test"}
_SKIP_REASONS = {  # by file kinds
    ("predictions",): "of seldkit's predictions, not labels; to use predictions as labels, copy them elsewhere",
    ("unsupported",): "of an unsupported type; save audio as WAV and labels as CSV",
    ("audio", "video", "labels"): "paired with no recording, or duplicating a preferred file",
}
# Four cells or more, of which the first two are numbers.
_EVENT_ROW = re.compile(rb'(?m)^"?[\d.]+"?[,;\t] *"?[\d.]+"?([,;\t][^,;\t\n]+){2}')


def find_recordings(roots: Sequence[Path], format: str, folds: Mapping[str, str]) -> tuple[list[Recording], list[str]]:
    """Return the recordings below `roots`, and notes on skipped files. The arguments are as in `load_corpus`."""
    files = list_files(roots)
    audio_names = {file.name.casefold() for file in files if file.kind == "audio"}
    # Audacity exports a track without labels as an empty file. Other text files matter only if named like audio.
    files = [
        replace(file, kind="unsupported" if _is_nonempty(file) else "labels") if file.kind == "text" else file
        for file in files
        if file.kind != "text" or file.name.casefold() in audio_names
    ]
    usable = [file for file in files if file.kind in ("audio", "video", "labels")]
    classifier = FileClassifier(usable, format, folds)
    usable = [file for file in usable if file.path not in classifier.reader.referenced_files]
    groups = list(group_by_recording(usable, classifier.get_role).values())
    without_audio = assign_shared_label_tables(groups)
    groups = _drop_non_recording_groups(groups) + without_audio
    used_paths = {file.path for group in groups for file in group.values()} | classifier.reader.referenced_files
    unused = [file for file in files if file.path not in used_paths]
    notes = []
    for kinds, reason in _SKIP_REASONS.items():
        if paths := [file.path for file in unused if file.kind in kinds]:
            notes.append(f"{format_count(len(paths), 'file')} {reason}: {format_truncated_list(paths, 3)}.")
    return [classifier.build_recording(group) for group in groups], notes


def _is_nonempty(file: DiscoveredFile) -> bool:
    """False for an empty file and for a dangling link."""
    return os.path.isfile(file.path) and os.path.getsize(file.path) > 0


def _parse_fold(file: DiscoveredFile) -> str:
    return file.parse_number_after("fold") or file.parse_number_after("split")


def get_starss_split(file: DiscoveredFile) -> str:
    return _STARSS_FOLDS.get(file.parse_number_after("fold"), "")


def _drop_non_recording_groups(groups: list[RecordingFiles]) -> list[RecordingFiles]:
    """Drop unrelated tables, videos and links, but keep a recording with a missing file, so that it is reported."""

    def has_audio(files: RecordingFiles) -> bool:
        return bool(files.keys() & {*FORMATS}) or files.keys() == {"labels", "video"}

    label_directories = {files["labels"].directory for files in groups if has_audio(files) and "labels" in files}
    video_directories = {files["video"].directory for files in groups if files.keys() == {"labels", "video"}}

    def is_incomplete_recording(files: RecordingFiles) -> bool:
        if not (labels := files.get("labels")):
            return files["video"].directory in video_directories
        if _parse_fold(labels) or re.search("metadata|label", "/".join(labels.directories), re.IGNORECASE):
            return True
        if (labels.directory not in label_directories and not labels.splits) or not _is_nonempty(labels):
            return False
        with open(labels.path, "rb") as table:
            return not labels.path.lower().endswith(".txt") and bool(_EVENT_ROW.search(table.read(2_000)))

    def is_dangling_link(files: RecordingFiles) -> bool:
        return "labels" not in files and all(os.path.islink(f.path) and not _is_nonempty(f) for f in files.values())

    return [f for f in groups if (has_audio(f) or is_incomplete_recording(f)) and not is_dangling_link(f)]


class FileClassifier:
    """Determines the format and split of each file, using the other files as context."""

    def __init__(self, files: Iterable[DiscoveredFile], format: str, folds: Mapping[str, str]) -> None:
        self._format, self._folds, self.reader = format, folds, MetadataFileReader()
        self._source_formats: dict[str, set[str]] = defaultdict(set)
        self._source_splits: dict[str, set[str]] = defaultdict(set)
        self._has_train_directory: set[str] = set()
        self._test_folds: dict[str, set[str]] = defaultdict(set)  # by source: the folds in its test directories
        for file in files:
            if "train" in (named := file.splits):
                self._has_train_directory.add(file.source)
            if "test" in named and (fold := _parse_fold(file)):
                self._test_folds[file.source].add(fold)
            declared = self._read_metadata([file]).get("split")
            implied = declared or self._folds.get(_parse_fold(file)) or get_starss_split(file)
            self._source_splits[file.source] |= named or {implied} - {""}
            if file.kind == "audio":
                self._source_formats[file.source].update(file.format_evidence)
        common = os.path.commonpath(list(self._source_splits) or ["/"])
        self._ancestors = {source: Path(source).relative_to(common).parts[:-1] for source in self._source_splits}

    def _read_metadata(self, files: Iterable[DiscoveredFile]) -> Settings:
        declarations: dict[str, Settings] = {}
        for file in files:
            declarations |= self.reader.read_declarations(file.directory)
        return merge_metadata(declarations) if declarations else {}

    def get_role(self, file: DiscoveredFile) -> str:
        """The format of an audio file, or the kind of any other."""
        if file.kind != "audio":
            return file.kind
        if declared := self._read_metadata([file]).get("format"):
            return declared
        evidence, name = dict(file.format_evidence), os.path.basename(file.source)
        if len(self._source_formats[file.source]) < 2:  # otherwise the source's name is no evidence
            evidence |= dict.fromkeys(parse_format_names(name), f"the directory {name}")
        return resolve_unique_value("format", evidence, file.path) or self._format

    def build_recording(self, files: RecordingFiles) -> Recording:
        first = next(files[role] for role in (*FORMATS, "labels", "video") if role in files)
        paths = {role: file.path for role, file in files.items()}
        if first.kind != "audio" and "video" in files:  # use the video's audio track
            paths[self._format] = paths["video"]
        # The channel selection may differ between formats, so merge only the requested format's metadata.
        primary = files.get(self._format, first)
        declared = self._read_metadata(file for file in files.values() if file.kind != "audio" or file is primary)
        for format, key in (("foa", "order"), ("mic", "array")):
            if format in files and (value := self._read_metadata([files[format]]).get(key)):
                declared[key] = value
        split = declared.get("split") or self._infer_split(files, first)
        room = declared.get("room") or first.parse_number_after("room")
        metadata = SourceMetadata.from_mapping(declared)
        return Recording(first.name, split, _parse_fold(first), room, **paths, source=first.source, metadata=metadata)

    def _infer_split(self, files: RecordingFiles, primary_file: DiscoveredFile) -> str:
        """Infer an undeclared split from, in order of precedence, `folds`, directory names and the STARSS folds.

        Without any of these, a recording is "train" if it has labels and "eval" otherwise.
        """
        fold = _parse_fold(primary_file)
        if fold in self._folds:
            return self._folds[fold]
        evidence = {
            split: f"the directory {name}"
            for f in files.values()
            for name in self._list_split_evidence_directories(f)
            for split in parse_split_names(name)
        }
        starss_split = get_starss_split(primary_file) if "test" not in self._folds.values() else ""
        # Synthetic corpora put fold1 to fold3 in their names in every split, so a directory name overrides them.
        # Fold 4 is STARSS's test fold, so a directory that names another split is a conflict, unless the source's
        # test directories hold other folds instead, as TAU-NIGENS's do.
        has_other_test_fold = evidence and "4" not in (self._test_folds.get(primary_file.source) or {"4"})
        if starss_split == "test" and evidence.keys() != {"eval"} and not has_other_test_fold:
            evidence.setdefault("test", "fold4 in its name")
        if split := resolve_unique_value("split", evidence, primary_file.path):
            return split
        if starss_split or (fold and "test" in self._folds.values()):
            return "train"
        if fold:
            raise SeldError(
                f"{primary_file.path} is in fold {fold}, which is not a STARSS fold, so its split is unknown. "
                'Assign the splits with `seldkit.write_manifest("DIR", out="FILE", folds={"1": "train", "2": "val", '
                '"3": "test"})`, and use that manifest.'
            )
        return self._assume_train_split(primary_file) if "labels" in files else "eval"

    def _list_split_evidence_directories(self, file: DiscoveredFile) -> list[str]:
        """The directory names that are evidence of the file's split.

        Those within the source always count. The source's name counts unless it contains several splits. With
        several sources, an ancestor counts if its whole name is a split, such as "test".
        """
        source_name = [os.path.basename(file.source)] if len(self._source_splits[file.source]) < 2 else []
        return [*filter(is_split_name, self._ancestors[file.source]), *source_name, *file.directories]

    def _assume_train_split(self, file: DiscoveredFile) -> str:
        """Return "train" for a labelled recording, or raise SeldError if anything suggests that it is held out."""
        names = {"its name": file.name}
        names |= {f"the directory {name}": name for name in self._ancestors[file.source]}
        names |= {f"the directory {name}": name for name in file.source.split(os.sep)[-3:-1] if is_split_name(name)}
        conflicts = {split: origin for origin, name in names.items() for split in parse_split_names(name) - {"train"}}
        if file.source in self._has_train_directory and "test" not in set().union(*self._source_splits.values()):
            conflicts.setdefault("test", "its location outside the training directory")
        if file.source in self._has_train_directory and "dev" in map(str.lower, file.directories):
            conflicts.setdefault("val", "the directory dev")
        if conflicts:
            raise make_conflicting_evidence_error("split", {"train": "having labels", **conflicts}, file.path)
        return "train"
