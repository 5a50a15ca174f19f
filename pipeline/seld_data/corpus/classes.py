"""Class lists. A class's index is its position in the list, counted from 0."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from seld_data.corpus.metadata import MetadataFileReader
from seld_data.corpus.recordings import Corpus
from seld_data.corpus.source_files import walk_directory
from seld_data.errors import SeldError, format_truncated_list
from seld_data.storage.files import read_text
from seld_data.storage.protected_writer import PREDICTIONS, find_prediction_files
from seld_data.units import MAX_CLASSES

STARSS_CLASSES = (
    "female speech",
    "male speech",
    "clapping",
    "telephone",
    "laughter",
    "domestic sounds",
    "footsteps",
    "door",
    "music",
    "musical instrument",
    "water tap",
    "bell",
    "knock",
)
ClassLists = dict[str, tuple[str, ...]]  # keyed by the file or source that declares each
CLASSES_FILE = "classes.txt"
_PARENT_LEVELS = 3  # maximum depth of a label directory below its corpus's class list
_HEADER = re.compile(
    r"(\W*(sound|event|class(es)?|labels?|names?|category|categories|list|of|id|idx|index|number))+\W*", re.IGNORECASE
)
_NUMBERED = re.compile(r"(\d+)(?:\s*[,;:.)|=]\s*(?!\d+$)|\s+(?!\d+$))(.+)|(.*\D)\s*[,;\t]\s*(\d+)")
_DCASE_RECORDING = re.compile(r"fold\d+_room\d+_mix\d+", re.IGNORECASE)
_SAMPLED_LABEL_FILES = 20


def normalize_class_name(name: str) -> str:
    """Normalize case, Unicode form, and spaces or underscores between words."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def validate_class_names(names: Sequence[str], origin: object) -> tuple[str, ...]:
    """Return `names` if they form a valid class list. `origin` prefixes error messages."""
    if not 0 < len(names) <= MAX_CLASSES:
        raise SeldError(f"{origin} lists {len(names)} classes; there must be 1 to {MAX_CLASSES}.")
    seen = set()
    for index, name in enumerate(names):
        key = normalize_class_name(name)
        if not key or key in seen:
            raise SeldError(f"{origin}: class {index} ({name!r}) is empty or listed twice.")
        if key.isdecimal() and int(key) != index:
            raise SeldError(
                f"{origin}: class {index} is named {name}, so a {name} in a label file could mean either of two "
                "classes. Labels count classes from 0; give the classes names in words."
            )
        seen.add(key)
    return tuple(names)


def read_classes_file(path: Path) -> tuple[str, ...]:
    """Read one name per line, optionally with its index. Skip a header, a title with a colon, and comments."""
    lines = [line.strip(" \t,;") for line in read_text(path).splitlines()]
    rows = [(number, line) for number, line in enumerate(lines, 1) if line and not re.match(r"#+(\s|$)", line)]
    while len(rows) > 1 and (_HEADER.fullmatch(rows[0][1].replace("_", " ")) or re.fullmatch(r"\D.*:", rows[0][1])):
        if normalize_class_name(rows[0][1]) in ("sound", "event"):
            raise SeldError(
                f"{path}, line {rows[0][0]}: {rows[0][1]!r} may be a header or a class. Remove it if it is a header, "
                "or write each class's index before its name."
            )
        del rows[0]
    names = [line.strip('"') for _, line in rows]
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(matches) == len(names) > 1:
        numbered = {int(match[1] or match[4]): (match[2] or match[3]).strip(' "') for match in matches}
        if sorted(numbered) != list(range(len(names))):
            raise SeldError(f"{path} does not number its classes 0 to {len(names) - 1}, as label files must.")
        return validate_class_names([numbered[index] for index in range(len(names))], path)
    for number, line in rows:
        if line.startswith("#"):
            raise SeldError(
                f"{path}, line {number}: {line!r} may be a comment or a class. Put a space after the # of a comment, "
                "or write each class's index before its name."
            )
    if len(rows) > 2 and rows[1][0] > rows[0][0] + 1 and not lines[rows[0][0]] and rows[2][0] == rows[1][0] + 1:
        raise SeldError(
            f"{path}, line {rows[0][0]}: {rows[0][1]!r} precedes an empty line, so it may be a title or a class. "
            "Start a title with '# ', or remove the empty line after a class."
        )
    return validate_class_names(names, path)


def format_classes_file(classes: Sequence[str]) -> str:
    """Return the text of a classes.txt, with indices if the names alone would be ambiguous."""
    is_ambiguous = any(
        _HEADER.fullmatch(name) or _NUMBERED.fullmatch(name) or re.match(r"#|.*:$", name.strip()) for name in classes
    )
    return "".join(f"{index}: {name}\n" if is_ambiguous else f"{name}\n" for index, name in enumerate(classes))


def parse_classes(text: str, origin: object = "`classes=...`", directory: Path = Path()) -> tuple[str, ...]:
    """Parse a count, comma-separated names, or the path of a file relative to `directory`."""
    if text.isdecimal():
        return validate_class_names(make_placeholder_names(min(int(text), MAX_CLASSES + 1)), origin)
    if "," in text and not os.path.isfile(directory / text):
        return validate_class_names([name.strip() for name in text.removesuffix(",").split(",")], origin)
    return read_classes_file(directory / text)


def read_directory_classes(directory: Path) -> tuple[str, ...] | None:
    """Read the directory's classes.txt, or return None if there is none."""
    return read_classes_file(directory / CLASSES_FILE) if (directory / CLASSES_FILE).is_file() else None


def read_predicted_classes(directory: Path) -> tuple[str, ...] | None:
    """Read the classes of a directory of predictions. An export has them beside its predictions/ directory."""
    if (classes := read_directory_classes(directory)) or directory.resolve().name != PREDICTIONS:
        return classes
    parent = Path(os.path.abspath(directory)).parent
    return (
        read_directory_classes(parent) if str(parent / CLASSES_FILE) in find_prediction_files([str(parent)]) else None
    )


def find_class_lists(directory: Path, label_directories: Iterable[str] = ()) -> ClassLists:
    """Return the class lists in a source's classes.txt and seldkit.toml files, keyed by file."""
    top, lists = os.path.abspath(directory), {}
    for parent, files in walk_directory(top):
        for name in files:
            if name.lower() == CLASSES_FILE and os.path.join(parent, name) not in find_prediction_files([parent]):
                lists[os.path.join(parent, name)] = read_classes_file(Path(parent, name))
    reader = MetadataFileReader()
    for parent in {top, *label_directories}:
        for file, declared in reader.read_declarations(parent).items():
            if "classes" in declared:
                lists[file] = parse_classes(declared["classes"], file, Path(file).parent)
    return lists


def find_parent_class_lists(directory: Path) -> ClassLists:
    """Return the classes.txt lists in the nearest ancestors, which may belong to an enclosing corpus."""
    parents = Path(os.path.abspath(directory)).parents[:_PARENT_LEVELS]
    found = {str(parent / CLASSES_FILE): names for parent in parents if (names := read_directory_classes(parent))}
    return {file: found[file] for file in found if file not in find_prediction_files([os.path.dirname(file)])}


def make_placeholder_names(class_count: int) -> tuple[str, ...]:
    return tuple(f"class {index}" for index in range(class_count))


def has_placeholder_names(classes: Sequence[str]) -> bool:
    return bool(classes) and tuple(classes) == make_placeholder_names(len(classes))


def has_class_names(corpus: Corpus) -> bool:
    """Whether `corpus.classes` is more than a guess: it is declared, or the files use STARSS's file or class names."""
    labeled = [recording for recording in corpus.recordings if recording.labels]
    if not corpus.classes_assumed or all(_DCASE_RECORDING.search(recording.id) for recording in labeled):
        return True
    for recording in labeled[:_SAMPLED_LABEL_FILES]:
        with suppress(SeldError):
            text = normalize_class_name(read_text(Path(recording.labels)))
            if re.search(rf"(?<![\w/.-])({'|'.join(STARSS_CLASSES)})(?![\w/.-])", text):
                return True
    return False


def is_class_prefix(prefix: Sequence[str], classes: Sequence[str]) -> bool:
    return [*map(normalize_class_name, prefix)] == [*map(normalize_class_name, classes[: len(prefix)])]


def map_class_indices(source: Sequence[str], target: Sequence[str]) -> list[int]:
    """Return the index in `target` of each class of `source`, or -1. Placeholder names are matched by index."""
    if has_placeholder_names(source) or has_placeholder_names(target):
        return [index if index < len(target) else -1 for index in range(len(source))]
    indices = {normalize_class_name(name): index for index, name in enumerate(target)}
    return [indices.get(normalize_class_name(name), -1) for name in source]


def match_predicted_classes(
    predicted: Sequence[str], labeled: Sequence[str], system: object, corpus: object
) -> tuple[list[int], list[str]]:
    """Return `map_class_indices(predicted, labeled)`, and remarks on the classes that only `system` or `corpus` has."""
    indices = map_class_indices(predicted, labeled)
    extra = format_truncated_list(name for name, index in zip(predicted, indices, strict=True) if index < 0)
    missing = format_truncated_list(name for index, name in enumerate(labeled) if index not in indices)
    if max(indices) < 0:
        raise SeldError(
            f"{system} and {corpus} have different class lists, with no name in common: {extra} against {missing}. "
            f"Score on a corpus with these classes, or correct the names in its {CLASSES_FILE}."
        )
    remarks = [f"Predictions of {extra} are not scored, since the labels have no such class."] if extra else []
    if missing:
        remarks.append(f"The system has no class for {missing}, so those events count as missed.")
    return indices, remarks


def merge_class_lists(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the union by name. The longest list comes first, so a list that extends the others keeps its indices."""
    merged: dict[str, str] = {}
    for names in sorted(lists, key=len, reverse=True):
        for name in names:
            merged.setdefault(normalize_class_name(name), name)
    return tuple(merged.values())


def resolve_consistent_classes(lists: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Return the longest of one source's `lists`, which are keyed by origin. The others must be its prefixes."""
    merged = merge_class_lists(lists.values())
    if not all(is_class_prefix(names, merged) for names in lists.values()):
        raise SeldError(
            f"{' and '.join(sorted(lists))} have different class lists, in one source. Make them equal, or pass "
            "each directory as a separate source; classes are then merged by name."
        )
    return merged
