"""A sweep's results: the mean and standard deviation of each metric over seeds, as tables and as a report."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from seld_data.display import Table
from seld_data.errors import SeldError
from seld_data.provenance import Provenance, hash_json
from seld_data.storage.protected_writer import ProtectedWriter
from seld_data.storage.tables import format_csv
from seld_trainer.migrations.results import rename_legacy_result_file
from seld_trainer.scoring.tables import DAGGER_NOTE, format_metric
from seldkit.sweep.plan import Sweep, Trial
from seldkit.sweep.steps import create_trial_evaluation, is_trial_trained, restore_missing_caches, score_trial

Key = tuple[str, str, str]  # the corpus, system and format of one row
Result = tuple[Mapping[str, float | None], bool]  # one seed's metrics, and whether it was chosen on the test fold
_KEY_COLUMNS = ("corpus", "system", "format")


def write_sweep_tables(sweep: Sweep, force: bool = False) -> tuple[Table, list[str]]:
    """Write table.csv, table.md and table.tex from the finished trials. Return the table and the unfinished names."""
    rows, unfinished = _group_finished_trials(sweep)
    results = _collect_seed_metrics(sweep, rows)
    table, numbers = build_seed_statistics_tables(results)
    texts = {
        sweep.out / "table.csv": format_csv(numbers),
        sweep.out / "table.md": table.to_markdown(),
        sweep.out / "table.tex": table.to_latex(len(_KEY_COLUMNS)),
    }
    writer = ProtectedWriter("table", force)
    rename_legacy_result_file(sweep.out / "table.csv", ",".join(_KEY_COLUMNS))
    writer.require_overwritable(texts)
    chosen_on_test = any(is_biased for seeds in results.values() for _, is_biased in seeds)
    provenance = Provenance(settings=hash_json(sweep.table), data=hash_json(numbers), chosen_on_test=chosen_on_test)
    for path, text in texts.items():
        writer.write_text(path, text, provenance)
    return table, unfinished


def write_sweep_report(sweep: Sweep, path: Path, average: str = "macro", force: bool = False) -> None:
    """Write an HTML report with the sweep's table, every seed's learning curve, and each row's first seed in detail."""
    from seld_trainer.report.page import write_report
    from seld_trainer.report.runs import build_run_report_section, list_learning_curve_points

    rows, unfinished = _group_finished_trials(sweep)
    if not rows:
        raise SeldError(f"No trial of {sweep.file} has finished. Run: `seldkit.run_sweep({str(sweep.file)!r})`")
    sections = []
    for trials in rows.values():
        evaluations = [create_trial_evaluation(sweep, trial) for trial in trials]
        runs = [run for evaluation in evaluations for run in evaluation.runs]
        logs = {str(run.path.relative_to(run.path.parents[1])): list_learning_curve_points(run) for run in runs}
        section = build_run_report_section(evaluations[0], score_trial(sweep, trials[0]))
        sections.append(replace(section, name=trials[0].name, logs=logs))
    table, _ = build_seed_statistics_tables(_collect_seed_metrics(sweep, rows, average))
    if unfinished:
        table.notes.append(f"Not finished: {', '.join(unfinished)}.")
    write_report(path, sections, average, force, table)


def _group_finished_trials(sweep: Sweep) -> tuple[dict[Key, list[Trial]], list[str]]:
    """The finished trials of each row, and the names of the others."""
    restore_missing_caches(sweep)
    rows, unfinished = defaultdict(list), []
    for trial in sweep.trials:
        if is_trial_trained(sweep, trial):
            rows[trial.corpus, trial.system, trial.format].append(trial)
        else:
            unfinished.append(trial.name)
    return rows, unfinished


def _collect_seed_metrics(
    sweep: Sweep, rows: Mapping[Key, list[Trial]], average: str = "macro"
) -> dict[Key, list[Result]]:
    def compute_trial_metrics(trial: Trial) -> Result:
        scores = score_trial(sweep, trial)
        return scores.get_official_metrics(average), scores.chosen_on_test

    return {key: [*map(compute_trial_metrics, trials)] for key, trials in rows.items()}


def build_seed_statistics_tables(results: Mapping[Key, Sequence[Result]]) -> tuple[Table, list[list[object]]]:
    """Means and standard deviations over seeds: as a formatted table, and as rows of unrounded numbers."""
    names = list(dict.fromkeys(name for seeds in results.values() for metrics, _ in seeds for name in metrics))
    text = [[*_KEY_COLUMNS, "seeds", *names]]
    columns = [f"{name}{part}" for name in names for part in ("", "_deviation")]
    numbers: list[list[object]] = [[*_KEY_COLUMNS, "seeds", *columns, "chosen_on_test"]]
    notes = set()
    for (corpus, system, format), seeds in results.items():
        chosen_on_test = any(is_biased for _, is_biased in seeds)
        if chosen_on_test:
            notes.add(DAGGER_NOTE)
        text.append([corpus, f"{system} †" if chosen_on_test else system, format, str(len(seeds))])
        numbers.append([corpus, system, format, len(seeds)])
        for name in names:
            values = [value for metrics, _ in seeds if (value := metrics.get(name)) is not None]
            mean = statistics.mean(values) if values else None
            deviation = statistics.stdev(values) if len(values) > 1 else None
            cell = format_metric(name, mean)
            if deviation is not None:
                cell += f" ± {format_metric(name, deviation)}"
                notes.add("Mean ± standard deviation over seeds.")
            if 0 < len(values) < len(seeds):
                cell += f" ({len(values)})"
                notes.add("In brackets: the number of seeds for which the metric is defined.")
            text[-1].append(cell)
            numbers[-1] += [mean, deviation]
        numbers[-1].append(str(chosen_on_test).lower())
    return Table(text, sorted(notes)), numbers
