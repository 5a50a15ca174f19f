"""The public API is typed, documented, lazily imported, and consistent with the commands."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import seldkit
from seld_cli.binding import ApiCommand
from seld_cli.main import seld
from support import invoke_cli

API_COMMANDS = [command for command in seld.commands.values() if isinstance(command, ApiCommand)]


@pytest.mark.parametrize("name", seldkit.__all__)
def test_public_functions_document_each_parameter(name):
    value = getattr(seldkit, name)
    assert inspect.getdoc(value)
    if inspect.isfunction(value):
        documented = re.findall(r"^ {4}\**(\w+):", inspect.getdoc(value), re.MULTILINE)
        assert inspect.signature(value).parameters.keys() <= set(documented)


@pytest.mark.parametrize("command", API_COMMANDS, ids=lambda command: command.name)
def test_command_defaults_match_the_api(command):
    assert "Usage:" in invoke_cli(command.name, "--help").stdout
    parameters, context = command.get_api_signature().parameters, click.Context(command)
    for option in command.params:
        default = option.get_default(context)
        if option.name in parameters and option.name != "shard" and isinstance(default, str | int | float) and default:
            assert parameters[option.name].default == default


@pytest.mark.slow
def test_mypy_sees_the_api_signatures(tmp_path):
    root = Path(__file__).parents[2]
    program = "import seldkit\nreveal_type(seldkit.train)\nseldkit.train('swift', steps='3')\nseldkit.absent\n"
    (tmp_path / "program.py").write_text(program)
    environment = os.environ | {
        "MYPYPATH": os.pathsep.join(str(root / name) for name in ("cli", "pipeline", "trainer"))
    }
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--follow-imports=silent", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert re.search(r"steps: int \| None.*-> seld_trainer.runs.record.Run", output)
    assert 'Argument "steps" to "train" has incompatible type' in output
    assert 'has no attribute "absent"' in output


def test_reading_a_run_writes_nothing(run, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    copy = Path(shutil.copytree(run, tmp_path / "run"))
    files_before = sorted([*tmp_path.rglob("*"), *Path(cache).rglob("*")])
    assert seldkit.open_run(copy).open_cache().selected_variants
    assert sorted([*tmp_path.rglob("*"), *Path(cache).rglob("*")]) == files_before


@pytest.mark.parametrize(
    ("function", "arguments"), [("report", ["run"]), ("plot", ["recording", "run"]), ("compare", ["a", "b"])]
)
def test_misspelled_keyword_is_rejected(function, arguments):
    with pytest.raises(TypeError, match="'metric'"):
        getattr(seldkit, function)(*arguments, metric=2024)


@pytest.mark.parametrize(("function", "arguments"), [("report", ["run"]), ("score", ["run"]), ("compare", ["a", "b"])])
def test_unknown_average_is_rejected_before_scoring(function, arguments):
    with pytest.raises(seldkit.SeldError, match="average must be one of macro, micro"):
        getattr(seldkit, function)(*arguments, average="mean")
