"""The report: one HTML file with no external resources and no scripts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from seld_data.display import Table
from seld_data.errors import SeldError
from seld_data.provenance import Provenance, hash_json
from seld_data.storage.protected_writer import ProtectedWriter
from seld_trainer.migrations.results import rename_legacy_result_file
from seld_trainer.report import analysis, curves, pictures
from seld_trainer.report.breakdown import build_error_breakdown_table
from seld_trainer.report.thresholds import ThresholdCurve
from seld_trainer.scoring import tables
from seld_trainer.scoring.scores import Scores

_TIMELINE_COUNT = 3
_MAX_CONFUSION_CLASSES = 30


@dataclass(frozen=True)
class Section:
    """One system in the report."""

    name: str
    scores: Scores
    data: str = ""  # a description of the scored recordings
    spectrogram: Callable[[str], pictures.Spectrogram | None] = field(default=lambda recording: None)
    logs: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)  # training logs, by run
    settings: Mapping[str, list[tuple[str, object]]] = field(default_factory=dict)  # (name, value) pairs, by run
    threshold_curve: ThresholdCurve | None = None


def _build_section_template_context(section: Section, average: str) -> dict[str, Any]:
    scores, curve, timelines = section.scores, section.threshold_curve, []
    summary = scores.to_summary()
    for name, error in analysis.find_worst_recordings(scores, _TIMELINE_COUNT).items():
        background = section.spectrogram(name)
        figure = pictures.plot_timeline(
            name, background, scores.references[name], scores.predictions[name], scores.classes
        )
        timelines.append({"name": name, "error": error, "url": pictures.to_data_url(figure)})
    confused, confusions = analysis.build_truncated_confusion_matrix(scores, _MAX_CONFUSION_CLASSES)
    direction_figure = pictures.plot_error_by_direction(analysis.compute_error_by_direction(scores))
    return vars(section) | {
        "summary": summary,
        "overall": tables.build_overall_table(summary, average),
        "classes": tables.build_class_table(summary),
        "rooms": tables.build_room_table(summary, average),
        "breakdown": build_error_breakdown_table(scores),
        "thresholds": curve and pictures.to_data_url(curves.plot_threshold_curve(curve)),
        "confused": confused,
        "confusions": confusions.tolist(),
        "directions": pictures.to_data_url(direction_figure),
        "timelines": timelines,
    }


def _build_overview_table(contexts: Sequence[dict[str, Any]]) -> Table:
    """Each system's official scores, in the metrics that all the systems have."""
    rows = [dict(zip(*context["overall"][:2], strict=True)) for context in contexts]
    metrics = [name for name in rows[0] if name and all(name in row for row in rows)]
    table = Table([["system", *metrics]])
    for context, row in zip(contexts, rows, strict=True):
        name = context["name"]
        if context["scores"].chosen_on_test:
            name, table.notes = f"{name} †", [tables.DAGGER_NOTE]
        table.append([name, *(row[metric] for metric in metrics)])
    return table


def write_report(
    path: Path, sections: Sequence[Section], average: str = "macro", force: bool = False, overview: Table | None = None
) -> None:
    """Write the HTML file. `overview` replaces the default first table, which has one row per section."""
    if not sections:
        raise SeldError("A report needs at least one run or directory of predictions.")
    writer = ProtectedWriter("report", force)
    rename_legacy_result_file(path, "<title>SELD report: ")
    writer.require_overwritable([path])
    contexts = [_build_section_template_context(section, average) for section in sections]
    logs = {name: log for section in sections for name, log in section.logs.items()}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        sections=contexts,
        overview=overview or _build_overview_table(contexts),
        curves=pictures.to_data_url(curves.plot_learning_curves(logs)) if any(logs.values()) else "",
        average=average,
        metric_names={name for context in contexts for name in context["overall"][0]},
    )
    provenance = Provenance(
        data=hash_json([context["summary"] for context in contexts]),
        chosen_on_test=any(section.scores.chosen_on_test for section in sections),
    )
    writer.write_text(path, page, provenance)
