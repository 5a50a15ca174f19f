"""The `classes` argument of `load_pretrained_model`."""

import pytest

from seld_data.corpus.classes import STARSS_CLASSES
from seld_data.errors import SeldError
from seldkit.class_selection import resolve_tagger_classes

DOG, CAT, FOOTSTEPS = 74, 81, 53


def get_members(selection):
    return {name: entry.members for name, entry in resolve_tagger_classes(selection).items()}


def test_presets_keep_the_official_indices():
    assert tuple(get_members("STARSS")) == STARSS_CLASSES
    assert list(get_members("audioset").values()) == [(index,) for index in range(527)]


def test_names_come_from_text_a_list_or_a_file(write_file):
    expected = {"dog": (DOG,), "walk": (FOOTSTEPS,)}
    for selection in ("dog, walk", ["dog", "walk"], write_file("classes.txt", "dog\r\nwalk\r\n"), "classes.txt"):
        assert get_members(selection) == expected


def test_mapping_comes_from_a_dict_or_a_toml_file(write_file):
    path = write_file("map.toml", 'pet = ["Dog", "cat"]\n"a visitor" = "Walk, footsteps"\n')
    expected = {"pet": (DOG, CAT), "a visitor": (FOOTSTEPS,)}
    assert get_members(path) == get_members({"pet": ["Dog", "cat"], "a visitor": "Walk, footsteps"}) == expected


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ("Dog,Pinao", "'Pinao' does not name one AudioSet class. Did you mean 'Piano'"),
        ("Dgo", "Did you mean .*'Dog'"),
        ("keyboard", "Did you mean .*'Computer keyboard'"),
        ("inside", "Did you mean 'Small room' or"),
        ("starrs", "Did you mean 'starss'"),
        ("Dog,dog", "listed twice"),
        ("", "lists 0 classes"),
        ({"pet": []}, "'pet' must map to AudioSet names"),
        ({"pet": 3}, "'pet' must map to AudioSet names"),
        ("missing.toml", "missing.toml"),
    ],
)
def test_invalid_selection_names_the_cause(selection, message):
    with pytest.raises(SeldError, match=message):
        resolve_tagger_classes(selection)
