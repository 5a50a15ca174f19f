"""Lists of values and initial weights in sweep files."""

import pytest

import seldkit
from seld_data.errors import SeldError
from seld_data.provenance import hash_file_xxh3
from seldkit.sweep import read_sweep
from support import train_tiny_run


def read_trials(write_file, text):
    return {trial.system: trial for trial in read_sweep(write_file("s.toml", 'corpora.c = "data"\n' + text)).trials}


def test_lists_of_values_form_a_grid(write_file):
    trials = read_trials(
        write_file,
        """set = { rate = [0.01, 0.001], freeze = ["gru", "head"] }
        [systems]
        a = { model = "swift", set.options.width = [4, 8] }
        b = { model = "seldnet", set = { rate = 0.5, foa = [["mel"], ["mel", "iv"]] } }
        c = { ensemble = ["b"], set.threshold = [0.3, 0.4] }""",
    )
    assert [*trials] == [
        *(f"a+rate={rate}+options.width={width}" for rate in (0.01, 0.001) for width in (4, 8)),
        *("b+foa=mel", "b+foa=mel-iv", "c+threshold=0.3", "c+threshold=0.4"),
    ]
    first, second = trials["a+rate=0.001+options.width=8"].recipe, trials["b+foa=mel"].recipe
    assert (first.training.rate, first.options["width"], first.fine_tuning.freeze) == (0.001, 8, ["gru", "head"])
    assert (second.training.rate, second.inputs.foa) == (0.5, ["mel"])
    ensemble = trials["c+threshold=0.4"]
    assert (ensemble.members, ensemble.settings) == (("b+foa=mel", "b+foa=mel-iv"), {"threshold": 0.4})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("set.rate = []", "0 combinations"),
        ("set.rate = [0.1, 0.1]", "repeat a value"),
        ('set.rate = [0.1, "low"]', "rate must be a number"),
        ("set.rat = [0.1, 0.2]", "Did you mean rate"),
        (f"set = {{ steps = {[*range(1, 100)]}, batch = {[*range(1, 100)]} }}", "9,801 combinations"),
        ('init = "absent.pt"', "no weights file absent.pt"),
    ],
)
def test_invalid_grid_or_init_is_rejected(write_file, line, message):
    with pytest.raises(SeldError, match=message):
        read_trials(write_file, f'models = ["swift"]\n{line}')


@pytest.mark.slow
def test_sweep_starts_from_initial_weights(corpus, cache, write_file, monkeypatch):
    base = train_tiny_run(cache, "base-foa-3", settings={"options.width": 4})
    monkeypatch.setenv("BASE", "base")
    file = write_file(
        "s.toml",
        f"""corpora.c = "{corpus}"
        seeds = [3]
        init = "${{BASE}}-{{format}}-{{seed}}"
        set = {{ steps = 1, batch = 2, options.width = 4 }}
        systems.tuned = {{ model = "swift", set.rate_scale.gru = [0, 0.5] }}
        systems.scratch = {{ model = "swift", init = "" }}""",
    )
    names = [row[1] for row in seldkit.run_sweep(file, workers=0)[1:]]
    assert names == ["tuned+rate_scale.gru=0", "tuned+rate_scale.gru=0.5", "scratch"]
    runs = [seldkit.open_run(f"runs/s/c/{name}-foa-seed3") for name in names]
    assert [run.init for run in runs] == [hash_file_xxh3(base.best)] * 2 + [""]
    assert runs[0].progress["log"][0]["step"] == 0
    assert len(seldkit.run_sweep(file, only_table=True)) == 4
