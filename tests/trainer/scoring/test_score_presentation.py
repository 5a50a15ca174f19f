"""Scores in reports and sweep tables."""

from types import SimpleNamespace

import numpy as np
import pytest

from seld_data.display import Table
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_trainer.migrations.results import rename_legacy_result_file
from seld_trainer.report.page import Section, write_report
from seld_trainer.report.pictures import read_spectrogram
from seld_trainer.runs.lookup import find_default_run
from seld_trainer.scoring.scores import Scores
from seldkit.sweep.summary import build_seed_statistics_tables


def make_events(frames, label=0, azimuth=40, elevation=0):
    return Events.of(*np.broadcast_arrays(np.array(frames), label, 0, azimuth, elevation, 1))


@pytest.mark.slow
def test_report_needs_no_run_and_stays_small_for_many_classes(write_file):
    references = {"x": make_events(range(1_000), np.arange(1_000))}
    section = Section("<i>", Scores(references, references, [*map(str, range(1_000))], {}, chosen_on_test=True))
    with pytest.raises(SeldError, match="is kept"):
        write_report(write_file("best.pt", "weights"), [section])
    path = write_file("report.html", "<title>SELD report: old</title>")
    write_report(path, [section])
    assert "&lt;i&gt; †" in path.read_text() and path.stat().st_size < 500_000
    rename_legacy_result_file(path, "<title>SELD report: ")
    assert sorted(file.name for file in path.parent.glob("*.html")) == ["report.earlier1.html", "report.html"]


def test_spectrogram_is_computed_from_waveform_or_omitted():
    tone = np.sin(2 * np.pi * 1_000 * np.arange(24_000) / 24_000).reshape(50, 1, 480)
    cache = SimpleNamespace(
        rows=lambda *_: 50,
        read=lambda recording, name, start, stop: tone[start:stop],
        get_variant=lambda name: SimpleNamespace(rate=50),
    )
    levels, frequencies, time_range = read_spectrogram(cache, "x", ["absent_module:Feature", "iv", "waveform"])
    assert (time_range, {*frequencies[levels.argmax(0)]}) == ((0, 1), {1_000})
    assert read_spectrogram(cache, "x", ["absent_module:Feature", "encoder"]) is None


def test_latex_and_markdown_tables():
    seeds = [({"F": 0.2, "DOAE": None}, False), ({"F": 0.4, "DOAE": 12.0}, True)]
    table, numbers = build_seed_statistics_tables({("c", "my_net", "foa"): seeds})
    assert numbers[1] == ["c", "my_net", "foa", 2, pytest.approx(0.3), pytest.approx(0.02**0.5), 12, None, "true"]
    assert r"c & my\_net $^\dagger$ & foa & 2 & 0.300 $\pm$ 0.141 & 12.0 (1) \\" in table.to_latex(3)
    assert r"| c | my\_net † | foa | 2 | 0.300 ± 0.141 | 12.0 (1) |" in table.to_markdown()
    odd = Table([["a"], ["[1]\\input{x}|<b>\n5%"]])
    assert r"{[}1{]}\textbackslash{}input\{x\}\textbar{}\textless{}b\textgreater{} 5\% \\" in odd.to_latex()
    assert r"| \[1\]\\input{x}\|&lt;b&gt; 5% |" in odd.to_markdown()


def test_unrelated_run_json_is_ignored(write_file):
    for index, text in enumerate(['{"version": 7}', "[]", "not JSON"]):
        write_file(f"runs/{index}/run.json", text)
    with pytest.raises(SeldError, match="There is no run"):
        find_default_run()
    write_file("runs/newer/run.json", '{"version": 99, "recipe": {}, "variants": {}}')
    with pytest.raises(SeldError, match="Upgrade"):
        find_default_run()
