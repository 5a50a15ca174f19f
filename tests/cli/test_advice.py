"""Python advice in library messages becomes command-line syntax."""

import shlex

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seld_cli.advice import translate_advice
from seld_cli.main import seld


def translate_in_context(text):
    with click.Context(seld):
        return translate_advice(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pass `force=True`.", "Pass --force."),
        ('Pass `init="a b.pt", steps=0`.', "Pass --init 'a b.pt' --steps 0."),
        ('`settings={"audio.order": "fuma", "swap": False}`', "--set audio.order=fuma --set swap=false"),
        ("Omit `model=...` or `runs=...`.", "Omit --model or --run."),
        ('`seldkit.write_manifest("d", folds={"1": "val", "2": "val"})`', "seld manifest d --val-folds 1,2"),
        ("Use `seldkit.locate` first.", "Use `seld locate` first."),
        ('`snr=(1, 2), features=["x", "y"]`', "--snr 1 2 --features x,y"),
        (
            'Run: `seldkit.verify_cache("c", repair=True); seldkit.cache_features(["a", "-b"], "c")`',
            "Run: seld cache verify --cache c --repair; seld features a ./-b --cache c",
        ),
        ('Run: `seldkit.score(["a", "b"])`\nDone.', "Run: seld score --run a --run b\nDone."),
    ],
)
def test_python_advice_is_translated(text, expected):
    assert translate_in_context(text) == expected


@pytest.mark.parametrize(
    "text", ['Add `format = "mic"`.', "`unknown=1`", "`seldkit.Feature`", "`cache=open('x')`", "`cache=(`", "it's `a`"]
)
def test_other_text_is_unchanged(text):
    assert translate_in_context(text) == text


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text("a `'\"\\$;\né=", min_size=1))
def test_any_path_survives_shell_quoting(path):
    command = translate_in_context(f"`seldkit.prune_cache({path!r}, delete=True)`")
    assert shlex.split(command) == ["seld", "cache", "prune", "--cache", path, "--yes"]
