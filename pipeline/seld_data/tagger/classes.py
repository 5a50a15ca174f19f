"""AudioSet's classes, and class lists that are defined in terms of them.

`audioset.txt` has one class per line in the tagger's output order: its name, then any synonyms. A class is indented
under its parent. The names and relations are facts of Google's AudioSet (Gemmeke et al., 2017), whose class list
is CC BY 4.0 and whose ontology is CC BY-SA 4.0.
"""

import difflib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from seld_data.errors import SeldError
from seld_data.storage.tables import normalize_name


class AudioSetClass(NamedTuple):
    names: tuple[str, ...]  # the name that is reported, then its synonyms
    ancestors: tuple[int, ...]


class TaggerClass(NamedTuple):
    """A class whose score is `gain` times the summed probabilities of the AudioSet classes in `members`."""

    members: tuple[int, ...]
    gain: float


# Each is on half of AudioSet's clips, so the tagger gives it a high probability for almost any sound.
_FREQUENT_CLASSES, _FREQUENT_CLASS_GAIN = ("Speech", "Music"), 0.25

# These describe the room, the recording or the style of another sound. They are reported only if they are requested.
_CONTEXT_CLASSES = (
    "Conversation, Narration, Speech synthesizer, Strum, Tapping (guitar technique), Pizzicato, Background music, "
    "Effects unit, Chorus effect, Silence, Sound effect, Small room, Large room or hall, Public space, "
    "Urban or manmade, Rural or natural, Reverberation, Echo, Field recording"
)

# The gain and the members of each STARSS class, chosen on scenes of training sounds. The tagger takes washing machines
# and other appliances for engines, printers and aircraft.
_STARSS_MEMBERS = {
    "female speech": (8, "Female speech"),
    "male speech": (4, "Male speech"),
    "clapping": (16, "Clapping, Applause"),
    "telephone": (4, "Telephone, Telephone bell ringing, Ringtone, Alarm, Alarm clock"),
    "laughter": (16, "Laughter, Baby laughter, Giggle, Snicker, Belly laugh, Chuckle"),
    "domestic sounds": (
        1,
        "Vacuum cleaner, Blender, Microwave oven, Hair dryer, Boiling, Frying (food), Dishes, Cutlery, Mechanical fan, "
        "Air conditioning, Mechanisms, Noise, Vibration, Hum, Engine, Printer, Aircraft",
    ),
    "footsteps": (2, "Footsteps, Run, Shuffle"),
    "door": (4, "Door, Sliding door, Slam, Cupboard open or close, Drawer open or close, Creak"),
    "music": (0.25, "Music"),
    "musical instrument": (
        0.7,
        "Musical instrument, Guitar, Piano, Plucked string instrument, Keyboard (musical), Bowed string instrument, "
        "Brass instrument, Wind instrument, Mallet percussion, Drum, Cymbal",
    ),
    "water tap": (0.5, "Water tap, Sink (filling or washing), Water, Liquid, Drip, Pour, Fill (with liquid), Trickle"),
    "bell": (8, "Bell, Church bell, Change ringing (campanology), Bicycle bell, Jingle bell, Chime, Doorbell, Ding"),
    "knock": (8, "Knock"),
}


@cache
def load_audioset_classes() -> tuple[AudioSetClass, ...]:
    """Return AudioSet's 527 classes, in index order."""
    classes: list[AudioSetClass] = []
    path: list[int] = []
    for index, line in enumerate(resources.read_text(__package__, "audioset.txt").splitlines()):
        del path[(len(line) - len(line.lstrip())) // 2 :]
        classes.append(AudioSetClass(tuple(line.strip().split(", ")), tuple(path)))
        path.append(index)
    return tuple(classes)


def get_class_prior_gain(index: int) -> float:
    """Return the factor that makes the probability of an AudioSet class comparable with those of the others."""
    return _FREQUENT_CLASS_GAIN if load_audioset_classes()[index].names[0] in _FREQUENT_CLASSES else 1.0


@cache
def _list_normalized_class_names() -> list[set[str]]:
    return [{*map(normalize_name, entry.names)} for entry in load_audioset_classes()]


def find_audioset_class(name: str, origin: object = "`classes=...`") -> int:
    """Return the index of a class, given its name, a synonym, or its full AudioSet title such as "Walk, footsteps"."""
    classes, parts = load_audioset_classes(), {normalize_name(part) for part in name.split(",")}
    matches = [index for index, synonyms in enumerate(_list_normalized_class_names()) if parts <= synonyms]
    exact = [index for index in matches if normalize_name(classes[index].names[0]) in parts]
    if len(exact or matches) == 1:
        return (exact or matches)[0]
    names = {normalize_name(synonym): entry.names[0] for entry in classes for synonym in entry.names}
    similar = [names[key] for key in difflib.get_close_matches(normalize_name(name), names)]
    containing = [names[key] for key in names if normalize_name(name) in key]
    suggestions = list(dict.fromkeys([classes[index].names[0] for index in matches] + similar + containing))[:5]
    hint = f"Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else "Check its spelling."
    raise SeldError(
        f"{origin}: {name!r} does not name one AudioSet class. {hint} "
        f"The classes are listed in {Path(__file__).with_name('audioset.txt')}."
    )


def list_default_classes() -> list[TaggerClass]:
    """Return AudioSet's classes in index order. Those that describe the context of a sound have a gain of 0."""
    excluded = _parse_audioset_indices(_CONTEXT_CLASSES)
    return [
        TaggerClass((index,), 0 if index in excluded else get_class_prior_gain(index))
        for index in range(len(load_audioset_classes()))
    ]


def list_starss_classes() -> list[TaggerClass]:
    """Return STARSS's classes in index order."""
    return [TaggerClass(_parse_audioset_indices(members), gain) for gain, members in _STARSS_MEMBERS.values()]


def match_class_name(name: str) -> TaggerClass | None:
    """Return the class of STARSS, or else of AudioSet, that has this name. Return None if there is not exactly one."""
    for starss_name, (gain, members) in _STARSS_MEMBERS.items():
        if normalize_name(starss_name) == normalize_name(name):
            return TaggerClass(_parse_audioset_indices(members), gain)
    try:
        index = find_audioset_class(name)
    except SeldError:
        return None
    return TaggerClass((index,), get_class_prior_gain(index))


def _parse_audioset_indices(names: str) -> tuple[int, ...]:
    return tuple(map(find_audioset_class, names.split(", ")))
