"""Formats a score summary as tables, for the terminal, notebooks and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from seld_data.display import Table, TableDisplayMixin
from seld_data.errors import format_count

SPANS = ("official", "whole")
DAGGER_NOTE = "† Chosen on the test fold, so the scores are optimistic."
_SPANS_NOTE = "official: as the DCASE scorer counts, up to each recording's last label. whole: to its end."


class Summary(TableDisplayMixin, dict[str, Any]):
    """The dictionary that `seldkit.score` returns. It is displayed as tables."""

    def to_tables(self, average: str = "macro") -> list[Table]:
        rooms = [build_room_table(self, average)] if self["official"]["per_room"] else []
        overall = build_overall_table(self, average)
        overall.notes += [_SPANS_NOTE, *self["remarks"]]
        return [build_class_table(self), *rooms, overall]


def format_summary(summary: Mapping[str, Any], average: str = "macro") -> str:
    """Return the tables by class, by room and overall, followed by the remarks."""
    recordings = format_count(summary["recordings"], "recording")
    title = f"{summary['metrics']} metrics on {recordings}, with 95% jackknife intervals"
    return "\n\n".join([title, *map(repr, Summary(summary).to_tables(average))])


def format_metric(metric: str, value: float | None, interval: Sequence[float | None] = (None,)) -> str:
    """A metric as text: an angle to a tenth of a degree, and any other to three decimals."""
    if value is None:
        return "-"
    text = f"{value:z.{1 if metric in ('LE', 'DOAE') else 3}f}"
    if None in interval:
        return text
    return f"{text} [{format_metric(metric, interval[0])}, {format_metric(metric, interval[1])}]"


def build_overall_table(summary: Mapping[str, Any], average: str) -> Table:
    """A row for each span, and one for the classes that occur if the macro average includes others."""
    rows = [["", *summary["official"][average]]]
    for span in SPANS:
        values, intervals = summary[span][average], summary[span][f"{average}_interval_95"]
        rows.append([f"{span}, {average}", *(format_metric(name, values[name], intervals[name]) for name in values)])
    present = summary["official"]["over_present_classes"]
    if average == "macro" and present != summary["official"]["macro"]:
        rows.append(["classes that occur", *(format_metric(*pair) for pair in present.items())])
    return Table(rows)


def build_class_table(summary: Mapping[str, Any]) -> Table:
    values, intervals = summary["official"]["per_class"], summary["official"]["per_class_interval_95"]
    names = [name for name in values if name != "ER"]  # ER is pooled, and so the same for every class
    rows = [
        [title, *(format_metric(name, values[name][index], intervals[name][index]) for name in names)]
        for index, title in enumerate(summary["classes"])
    ]
    return Table([["class", *names], *rows])


def build_room_table(summary: Mapping[str, Any], average: str) -> Table:
    rooms = summary["official"]["per_room"]
    rows = [[room, *(format_metric(*pair) for pair in rooms[room][average].items())] for room in rooms]
    notes = ["Each room is averaged over the classes that occur in it."] if average == "macro" else []
    return Table([["room", *summary["official"][average]], *rows], notes)
