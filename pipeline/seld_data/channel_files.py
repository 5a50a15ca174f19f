"""Recordings that are stored as one mono file per channel.

One path stands for all the files, with the differing part in braces and in channel order: `take_ch{1,2,3,4}.wav`.
The functions that open, hash or stat audio accept such a path.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_BRACES = re.compile(r"(.*)\{([^{}/,]+(?:,[^{}/,]+)+)\}([^{}/]*)")
# A bare number is not enough: take1.wav and take2.wav may be separate recordings.
_CHANNEL_WORD = r"(?:^|[-_. ]+)(?:ch|chan|channel|mic|microphone|capsule|tr|trk|track)[-_ ]?"
_NUMBERED_FILE = re.compile(rf"((.*?){_CHANNEL_WORD})(\d+)(\.\w+)", re.IGNORECASE)


def list_channel_files(path: str | Path) -> list[str]:
    """The files that `path` stands for. An ordinary path stands for itself."""
    match = _BRACES.fullmatch(str(path)) if "{" in str(path) and not os.path.lexists(path) else None
    return [f"{match[1]}{part}{match[3]}" for part in match[2].split(",")] if match else [str(path)]


def get_audio_stem(path: str | Path) -> str:
    """The file name without its suffix and any channel list. If nothing remains, the name of the directory."""
    stem = Path(path).stem
    if len(list_channel_files(path)) == 1:
        return stem
    stem = re.sub(rf"(?:{_CHANNEL_WORD}|[-_. ]*)\{{[^{{}}]*\}}(?=[^{{}}]*$)", "", stem, flags=re.IGNORECASE)
    return stem or Path(os.path.abspath(path)).parent.name


def merge_channel_files(paths: Sequence[str]) -> list[str]:
    """Replace mono files that differ only in a channel number, such as take_ch1.wav, by one path for each set.

    A set is not merged if `paths` also has a file of the whole recording, such as take.wav.
    """
    numbers_by_name = defaultdict(set)
    for path in paths:
        start = path.rfind(os.sep) + 1
        if match := _NUMBERED_FILE.fullmatch(path[start:]):
            numbers_by_name[path[:start] + match[1], path[:start] + match[2], match[4]].add(match[3])
    stems = {os.path.splitext(path)[0] for path in paths} if numbers_by_name else set()
    replacements: dict[str, str] = {}
    for (prefix, stem, suffix), found in numbers_by_name.items():
        numbers = sorted(found, key=int)
        members = [f"{prefix}{number}{suffix}" for number in numbers]
        if len(members) > 1 and stem not in stems and any(map(_is_mono, members)):
            replacements |= dict.fromkeys(members, f"{prefix}{{{','.join(numbers)}}}{suffix}")
    return list(dict.fromkeys(replacements.get(path, path) for path in paths))


def _is_mono(path: str) -> bool:
    import soundfile

    try:
        return bool(soundfile.info(path).channels == 1)
    except soundfile.LibsndfileError:
        return False
