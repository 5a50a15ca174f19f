"""`--run` takes lists and patterns, as the arguments of `seld compare` do."""

import pytest

from seld_cli.result_commands import predict, score


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["runs/b,runs/a"], ["runs/b", "runs/a"]),
        (["runs/*"], ["runs/a", "runs/b"]),
        (["x,y", "runs/[a]"], ["x,y", "runs/a"]),
        (["missing*"], ["missing*"]),
    ],
)
def test_run_values_are_expanded(write_file, values, expected):
    for name in ("runs/a", "runs/b", "x,y"):
        write_file(f"{name}/run.json")
    arguments = [f"--run={value}" for value in values]
    for command, others in ((score, []), (predict, ["take.wav", "-o", "out"])):
        assert [*map(str, command.make_context("seld", arguments + others).params["runs"])] == expected
