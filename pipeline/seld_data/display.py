"""Tables for a terminal, a notebook, Markdown or LaTeX. Cells are always escaped."""

import html
import re
from collections.abc import Iterable

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which would be arguments of the previous row's end
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(text, quote=False))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)


class Table(list[list[str]]):
    """Rows of text, of which the first is the header. `notes` are sentences shown below the table."""

    def __init__(self, rows: Iterable[Iterable[object]], notes: Iterable[str] = ()) -> None:
        super().__init__([" ".join(str(cell).splitlines()) for cell in row] for row in rows)
        self.notes = list(notes)

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self]
        return "\n".join(lines + ([""] if self.notes else []) + self.notes)

    def _repr_html_(self) -> str:
        rows = (
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(["th"] + ["td"] * len(self), self, strict=False)
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The two classes keep a notebook from typesetting text between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{"".join(rows)}</table>{notes}</div>'

    def to_markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in self)
        lines = [header, "|" + " --- |" * len(self[0]), *rows, *(f"\n{_escape_markdown(note)}" for note in self.notes)]
        return "\n".join(lines) + "\n"

    def to_latex(self, text_columns: int = 1) -> str:
        """A `tabular` for the booktabs package. The first `text_columns` are aligned left, and the others right."""
        width = len(self[0])
        header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in self)
        notes = [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_escape_latex(note)}}} \\" for note in self.notes]
        begin = rf"\begin{{tabular}}{{{'l' * text_columns}{'r' * (width - text_columns)}}}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", *notes, "\\end{tabular}\n"])


class TableDisplayMixin:
    """A mixin for results: a terminal or a notebook shows the tables that `to_tables` returns."""

    def to_tables(self) -> list[Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.to_tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.to_tables())
