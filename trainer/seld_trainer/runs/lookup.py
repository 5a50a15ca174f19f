"""The default directory of a new run, and the default run of commands that are given none."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from seld_data.cache.index import MARKER
from seld_data.errors import SeldError, format_truncated_list
from seld_data.storage.files import read_text, write_text
from seld_data.storage.paths import PathCodec
from seld_trainer.runs.record import RECORD, Run, open_run

log = logging.getLogger("seldkit")
RUNS = Path("runs")
LAST_RUN = RUNS / "last-run.txt"  # one run per line, relative to the working directory; the last trained is first


def choose_run_directory(run: Run) -> Path:
    """runs/MODEL-FORMAT, or the first numbered successor that does not contain a different experiment."""
    stem = f"{run.recipe.name}-{run.format}"
    path, number = RUNS / stem, 1
    while path.exists() and (not _is_run_directory(path) or open_run(path).list_differences(run)):
        number += 1
        path = RUNS / f"{stem}-{number}"
    return path


def _is_run_directory(directory: Path) -> bool:
    """Whether the directory's run.json is seldkit's, even if damaged or newer. Other tools use that name too."""
    if not (directory / RECORD).is_file():
        return False
    text = (directory / RECORD).read_bytes()
    return (b'"recipe"' in text and b'"variants"' in text) or (directory / "sounds.npz").is_file()


def _read_trained_runs() -> list[Path]:
    lines = read_text(LAST_RUN).splitlines() if LAST_RUN.is_file() else []
    return [path for line in lines if line.strip() and _is_run_directory(path := Path(line.strip()))]


def record_last_run(run: Run) -> None:
    """Make `run` the default run, unless the working directory is read-only."""
    path = Path(PathCodec(".").encode(os.path.abspath(run.path)))
    with suppress(OSError):
        write_text(LAST_RUN, "".join(f"{entry}\n" for entry in dict.fromkeys([path, *_read_trained_runs()])))


def list_runs(root: Path = RUNS) -> list[Path]:
    """The runs under `root`, at any depth. Hidden directories and caches are not searched."""
    runs = []
    for directory, children, files in root.walk():
        children[:] = [child for child in children if not child.startswith(".") and MARKER not in files]
        if RECORD in files and _is_run_directory(directory):
            runs.append(directory)
    return sorted(runs)


def _matches_model_and_format(run: Run, model: str | None, format: str | None) -> bool:
    return (model is None or Path(model).stem == run.recipe.name) and format in (None, run.format)


def require_model_and_format(paths: Iterable[Path], model: str | None, format: str | None) -> None:
    """Raise SeldError if a run has a different `model` or `format`."""
    for run in map(open_run, paths):
        if not _matches_model_and_format(run, model, format):
            raise SeldError(
                f"{run.path} is a {run.format} run of {run.recipe.name}. Leave out `model=...` and `format=...`."
            )


def find_default_run(model: str | None = None, format: str | None = None) -> Run:
    """The last trained run that matches `model` and `format`, or else the only such run under runs/."""
    is_match = partial(_matches_model_and_format, model=model, format=format)
    last_trained = islice(filter(is_match, map(open_run, _read_trained_runs())), 1)
    runs = list(last_trained) or list(filter(is_match, map(open_run, list_runs())))
    if not runs:
        description = f"{model} run" if model else "run"
        raise SeldError(f"There is no {description} in {RUNS}/. Train one, or name one with `runs=...`.")
    if len(runs) > 1:
        names = format_truncated_list(run.path for run in runs)
        raise SeldError(f"Which run is meant: {names}? Name it with `runs=...`, or RUN= for make.")
    log.info(f"Using the run {runs[0].path}.")
    return runs[0]
