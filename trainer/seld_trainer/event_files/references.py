"""Lists and reads the references for scoring, from a directory of labels, a corpus or a manifest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from seld_data.corpus.classes import ClassLists
from seld_data.corpus.metadata import MetadataFileReader, merge_metadata
from seld_data.corpus.source_files import DiscoveredFile, group_by_recording, list_files
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.events.parsing import TableParser
from seld_data.events.reading import read_label_files, read_labels
from seld_data.label_tables import read_file_name_column
from seld_data.settings import Settings
from seld_data.storage.protected_writer import PREDICTIONS, ProtectedWriter
from seld_trainer.event_files.files import READER_KEYS, index_tables_by_name, read_event_files, resolve_reader_metadata


class Reference(NamedTuple):
    """A recording that has labels, audio or both. A missing path is ""."""

    name: str
    labels: str
    audio: str  # in any format
    subset: tuple[frozenset[str], str]  # its splits and fold number; recordings of one subset are scored together
    room: str
    table_key: str = ""  # its name in a label file's file column, if that is not the label file's stem
    metadata: Settings | None = None  # from a manifest's columns
    class_indices: Sequence[int] = ()  # if the label file has its own class list, the manifest's index of each class


@dataclass
class ReferenceSet:
    path: Path
    recordings: dict[str, Reference]  # keyed by case-folded name
    class_lists: ClassLists | None = None  # None for a directory, which is searched for them on demand


def list_references(path: Path, predicted: Mapping[str, DiscoveredFile]) -> ReferenceSet:
    """List a directory or manifest. `predicted` has the files to be scored, which may be in the same directory.

    A directory with a manifest.csv and no audio, as `seldkit.locate` writes it, is treated as that manifest.
    """
    if path.is_file():
        return _list_manifest_references(path)
    files = list_files([path])
    if not any(file.kind == "audio" for file in files) and _is_manifest(path / "manifest.csv"):
        return _list_manifest_references(path / "manifest.csv")
    labels = _select_label_files(files, predicted)
    audio = _pair_audio_files(files, labels)
    table_keys = _expand_shared_tables(labels, audio.keys() | predicted.keys()) if predicted.keys() - labels else {}
    reader = MetadataFileReader()

    @cache
    def get_declared_splits(*directories: str) -> frozenset[str]:
        declarations = {file: values for d in directories for file, values in reader.read_declarations(d).items()}
        splits = {file: {"split": values["split"]} for file, values in declarations.items() if "split" in values}
        return frozenset(merge_metadata(splits).values())

    recordings = {}
    for key, file in (audio | labels).items():
        splits = get_declared_splits(file.directory, audio.get(key, file).directory) or frozenset(file.splits)
        paths = labels[key].path if key in labels else "", audio[key].path if key in audio else ""
        subset = splits, file.parse_number_after("fold")
        recordings[key] = Reference(file.name, *paths, subset, file.parse_number_after("room"), table_keys.get(key, ""))
    return ReferenceSet(path, recordings)


def _expand_shared_tables(labels: dict[str, DiscoveredFile], paired: Collection[str]) -> dict[str, str]:
    """In `labels`, replace each unpaired table that lists files by an entry for each file. Return their stems."""
    stems = {}
    for key, table in [*labels.items()]:
        if key not in paired and (names := read_file_name_column(table.path)):
            del labels[key]
            for stem in (PureWindowsPath(name).stem for name in names):
                if labels.setdefault(stem.casefold(), replace(table, name=stem)).path == table.path:
                    stems[stem.casefold()] = stem
    return stems


def _list_manifest_references(path: Path) -> ReferenceSet:
    corpus, recordings = load_corpus([path]), {}
    for recording in corpus.recordings:
        audio = recording.foa or recording.mic or recording.stereo
        table_key = recording.table_key if Path(recording.table_key).name != Path(recording.labels).stem else ""
        metadata = {key: value for key, value in recording.metadata.known_fields.items() if key in READER_KEYS}
        subset = frozenset([recording.split]), recording.fold
        indices = recording.metadata.list_class_indices(len(corpus.classes)) if recording.metadata.class_indices else ()
        recordings[recording.id.casefold()] = Reference(
            recording.id, recording.labels, audio, subset, recording.room, table_key, metadata, indices
        )
    return ReferenceSet(path, recordings, {} if corpus.classes_assumed else {str(path): corpus.classes})


def find_audio_files(references: Path | str) -> dict[str, str]:
    """Map the case-folded name of each recording in a directory or manifest to one of its audio files."""
    return {key: r.audio for key, r in list_references(Path(references), {}).recordings.items() if r.audio}


class LabelReader:
    """Reads the labels of `references`. `metadata` must agree with their manifest and seldkit.toml files."""

    def __init__(
        self, references: Sequence[Reference], origin: Path, classes: Sequence[str], metadata: Settings
    ) -> None:
        self._references, self._classes = references, classes
        self.metadata = resolve_reader_metadata([reference.labels for reference in references], metadata)
        for index, reference in enumerate(references):
            if reference.metadata:
                declarations = {str(origin): reference.metadata, "the command": self.metadata[index]}
                self.metadata[index] = merge_metadata(declarations)

    def is_stereo(self) -> bool:
        """Whether the first non-empty label file has azimuths only, as in the stereo task."""
        for reference, metadata in zip(self._references, self.metadata, strict=True):
            path = Path(reference.labels)
            parser = TableParser(self._classes, metadata.get("columns", ""))
            table = parser.parse_file(path, reference.table_key or path.stem)
            if len(table.values):
                return {"azimuth", "elevation", "z"}.intersection(table.columns or ()) == {"azimuth"}
        return False

    def read_events(self, stereo: bool) -> list[Events]:
        pairs = list(zip(self._references, self.metadata, strict=True))
        read = partial(read_label_files, classes=self._classes, stereo=stereo)
        simple_files = [(r.labels, m) for r, m in pairs if not (r.table_key or r.class_indices)]
        batched = iter(read_event_files(simple_files, read))

        def read_one_reference(reference: Reference, metadata: Settings) -> Events:
            indices = reference.class_indices or range(len(self._classes))
            classes = [self._classes[index] for index in indices]
            events = read_labels(reference.labels, classes, recording=reference.table_key, stereo=stereo, **metadata)
            return events.map_classes(indices)

        # A file that is not named after its audio may have rows of many recordings, so it is read once for each.
        return [read_one_reference(r, m) if r.table_key or r.class_indices else next(batched) for r, m in pairs]


def is_auxiliary_table(path: Path) -> bool:
    """Whether a table is a manifest, or the list of low-confidence events that `seldkit.locate` writes."""
    return _is_manifest(path) or (path.name == "doubtful.csv" and _is_manifest(path.with_name("manifest.csv")))


def _is_manifest(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"seldkit manifest" in file.read(40)


def _select_label_files(
    files: Sequence[DiscoveredFile], predicted: Mapping[str, DiscoveredFile]
) -> dict[str, DiscoveredFile]:
    """Index the label files by name. seldkit's predictions count as labels only if they have been edited."""
    scored_paths = {file.path for file in predicted.values()}
    tables = [file for file in files if file.kind == "labels"]
    labels = index_tables_by_name([file for file in tables if file.path not in scored_paths] or tables)
    outputs = [file for file in files if file.kind == "predictions" and file.path.endswith(".csv")]
    writer = ProtectedWriter(PREDICTIONS)
    for key, file in index_tables_by_name(outputs).items():
        if key not in labels and writer.get_provenance(Path(file.path)) is None:
            labels[key] = file
        elif key not in labels and key in predicted and (file.path not in scored_paths or not tables):
            raise SeldError(f"{file.path} contains seldkit's predictions, not labels. Pass the labels as `ref=...`.")
    return labels


def _pair_audio_files(
    files: Sequence[DiscoveredFile], labels: Mapping[str, DiscoveredFile]
) -> dict[str, DiscoveredFile]:
    """Select one audio file of any format for each recording, under the key of its label file."""
    if not (audio := [file for file in files if file.kind == "audio"]):
        return {}
    keys = {file.path: key for key, file in labels.items()}
    tables = [file for file in files if file.path in keys]
    # With its path as its role, any number of audio files can pair with one label file.
    groups = group_by_recording([*audio, *tables], lambda file: file.path if file.kind == "audio" else "labels")
    return {
        keys[group["labels"].path] if "labels" in group else key: first
        for key, group in groups.items()
        if (first := next(iter(group.values()))).kind == "audio"
    }
