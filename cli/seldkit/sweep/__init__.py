"""Sweeps: a TOML file of corpora, systems, formats and seeds, run locally or on Slurm. See docs/clusters.md."""

from dataclasses import replace
from pathlib import Path

from seld_data.display import Table
from seld_data.errors import SeldError
from seldkit.arguments import StrPath
from seldkit.sweep.plan import Sweep, read_sweep

__all__ = ["Sweep", "SweepIncompleteError", "read_sweep", "run_sweep"]


class SweepIncompleteError(SeldError):
    """Some trials have no scores. `table` has those of the others."""

    def __init__(self, trials: list[str], table: Table) -> None:
        super().__init__(f"Unfinished: {', '.join(trials)}. Repeat the sweep to continue.")
        self.table = table


def run_sweep(
    file: StrPath,
    *,
    workers: int | None = None,
    only_table: bool = False,
    force: bool = False,
    device: str | None = None,
) -> Table:
    """Run a sweep's unfinished trials locally, and write its table as table.csv, table.md and table.tex.

    Args:
        file: The sweep's TOML file.
        workers: The number of processes that compute features. The default is the allotted cores.
        only_table: Train nothing, and write the table of the trials that have finished. A deleted cache is rebuilt.
        force: Replace edited results, and allow a cache to stop listing its current corpus.
        device: Overrides the file's device, such as "cpu" or "cuda".

    Returns:
        The table: the mean and standard deviation of each metric over seeds.
    """
    from seldkit.sweep import steps, summary

    sweep = replace(read_sweep(Path(file), device), force=force, workers=workers)
    failed = [] if only_table else steps.run_sweep_locally(sweep)
    table, unfinished = summary.write_sweep_tables(sweep, force)
    if failed or unfinished:
        raise SweepIncompleteError(unfinished or failed, table)
    return table
