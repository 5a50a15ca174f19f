"""Infers a recording's split and format from directory names. All evidence must agree."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache

from seld_data.corpus.metadata import METADATA_FILE
from seld_data.errors import SeldError
from seld_data.metadata_settings import SPLIT_NAMES
from seld_data.units import FORMATS

_SPLIT_WORDS = SPLIT_NAMES | {"tests": "test", "holdout": "test", "heldout": "test", "unseen": "test"}
_SPLIT_WORD = re.compile(rf"(?:dev)?({'|'.join(_SPLIT_WORDS)})(?:sets?|data|split|fold|files)?")


def _split_words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[a-z]+", re.sub(r"(hold|held)[-_ ]out", r"\1out", spaced))


@lru_cache(4096)
def parse_split_names(name: str) -> frozenset[str]:
    """The splits that a name mentions, such as {"test"} for dev-test-sony, TestSet and held_out."""
    if name == "eval-test":  # the evaluation set of TAU-NIGENS 2021
        return frozenset(["eval"])
    return frozenset(_SPLIT_WORDS[match[1]] for word in _split_words(name) if (match := _SPLIT_WORD.fullmatch(word)))


@lru_cache(4096)
def is_split_name(name: str) -> bool:
    """Whether a name consists only of a split, such as "test" or "train_set"."""
    words = [word for word in _split_words(name) if word not in ("set", "data", "dev")]
    return len(words) == 1 and bool(parse_split_names(name))


@lru_cache(4096)
def parse_format_names(name: str) -> frozenset[str]:
    """The format that a name mentions. Empty if it mentions several, such as foa_and_mic."""
    formats = frozenset(_split_words(name)).intersection(FORMATS)
    return formats if len(formats) == 1 else frozenset()


def resolve_unique_value(key: str, evidence: Mapping[str, str], path: str) -> str:
    """Return the only value in `evidence`, which maps values to their origins, or "" if it is empty."""
    if len(evidence) > 1:
        raise make_conflicting_evidence_error(key, evidence, path)
    return next(iter(evidence), "")


def make_conflicting_evidence_error(key: str, evidence: Mapping[str, str], path: str) -> SeldError:
    """The error for conflicting evidence about `key`, with the seldkit.toml line that resolves it."""
    reasons = ", but ".join(f"{origin} says {value}" for value, origin in evidence.items())
    lines = " or ".join(f'`{key} = "{value}"`' for value in evidence)
    return SeldError(
        f"The {key} of {path} is unclear: {reasons}. Put the line {lines} in "
        f"{os.path.join(os.path.dirname(path), METADATA_FILE)}."
    )
