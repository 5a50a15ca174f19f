import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import seldkit
from seld_data.errors import SeldError
from support import build_cache, find_file, invoke_cli, run_command, train_tiny_run

TEST_RECORDING = "fold4_room8_mix001"


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    seldkit.score(run)
    directory = tmp_path_factory.mktemp("saved") / "model"
    assert invoke_cli("save", run, "-o", directory).stdout.strip() == str(directory)
    return directory


def predict_rows(model, corpus):
    rows = seldkit.Predictor(model)(find_file(corpus, TEST_RECORDING)).events.table
    assert len(rows)
    return rows


def test_saved_model_predicts_like_its_run_in_another_directory(saved, run, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    for name in ("config.json", "model.safetensors"):
        shutil.copy(saved / name, tmp_path)
    np.testing.assert_array_equal(predict_rows(tmp_path, corpus), predict_rows(run, corpus))


def test_saved_files_have_a_card_and_no_path(saved, tmp_path_factory):
    card = (saved / "README.md").read_text()
    assert all(text in card for text in ("first-order ambisonics", "| 2023 | ER ", "| data hash |", "| 12 | "))
    assert not [path for path in saved.iterdir() if str(tmp_path_factory.getbasetemp()).encode() in path.read_bytes()]


def test_saved_model_scores_like_its_run_and_stays_unchanged(saved, run, cache):
    names = sorted(saved.iterdir())
    assert seldkit.score(saved, cache=cache)["official"] == seldkit.score(run)["official"]
    assert sorted(saved.iterdir()) == names
    with pytest.raises(SeldError, match="has no cache"):
        seldkit.score(saved)
    assert "F" in invoke_cli("compare", saved, run, "--cache", cache).stdout
    assert seldkit.compare(saved, run, cache=cache)["F"]["difference"] == 0


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_fine_tuning_from_a_saved_model_finds_a_leak(saved, corpus, tmp_path, name):
    import soundfile

    for kind, suffix in (("foa", "flac"), ("metadata", "csv")):
        for source, target in (("fold3_room1_mix001", "fold4_room5_mix001"), (TEST_RECORDING, "fold3_room6_mix001")):
            path = tmp_path / "corpus" / f"{target}.{suffix}"
            path.parent.mkdir(exist_ok=True)
            if kind == "foa":  # another digest, so that only the fingerprints can match
                soundfile.write(path, soundfile.read(find_file(corpus, source))[0] / 2, 24_000)
            else:
                shutil.copy(find_file(corpus, source, kind), path)
    build_cache(tmp_path / "corpus", tmp_path / "cache")
    with pytest.raises(SeldError, match="trained or validated on fold4_room5_mix001"):
        seldkit.train("swift", tmp_path / "cache", out=tmp_path / "run", steps=1, init=saved / name)


@pytest.mark.slow
def test_another_model_or_an_edited_card_is_not_replaced(saved, run, cache, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    with pytest.raises(SeldError, match="another run"):
        seldkit.save(train_tiny_run(cache, tmp_path / "other"), copy)
    (copy / "README.md").write_text("mine")
    with pytest.raises(SeldError, match="has been changed"):
        seldkit.save(run, copy)
    with pytest.raises(SeldError, match="is a run"):
        seldkit.save(run, run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 99}, "Upgrade seldkit"), ({"model": {}}, "is damaged"), ({"network": "planted:Net"}, "trust_code")],
)
def test_invalid_configuration_is_rejected(saved, tmp_path, monkeypatch, changes, message):
    copy = shutil.copytree(saved, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('imported', 'w')\nclass Net: ...\n")
    config = json.loads((copy / "config.json").read_text())
    (config["model"] if "network" in changes else config).update(changes)
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(SeldError, match=message):
        seldkit.load_model(copy)
    assert not (tmp_path / "imported").exists()


@pytest.fixture
def hub(saved, monkeypatch, tmp_path):
    """A mock of the hub on loopback, with the repository lab/model at the revision v1."""
    commit, files = "a" * 40, {name: (saved / name).read_bytes() for name in ("config.json", "model.safetensors")}

    class Handler(BaseHTTPRequestHandler):
        def send_headers(self):
            path = self.path.partition("?")[0]
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "b" * 40} for name, data in files.items()]
            info = {"id": "lab/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = {
                "/api/models/lab/model/revision/v1": json.dumps(info).encode(),
                f"/api/models/lab/model/tree/{commit}": json.dumps(tree).encode(),
                **{f"/lab/model/resolve/{commit}/{name}": data for name, data in files.items()},
            }.get(path, b"")
            self.send_response(200 if body else 404)
            for key, value in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": len(body)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_HEAD(self):
            self.send_headers()

        def do_GET(self):
            self.wfile.write(self.send_headers())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield
        server.shutdown()


@pytest.mark.slow
def test_model_on_the_hub_predicts_like_its_run(hub, run, corpus, tmp_path):
    audio = find_file(corpus, TEST_RECORDING)
    result = run_command("predict", audio, "--run", "hf://lab/model@v1", "-o", tmp_path / "remote")
    assert result.returncode == 0, result.stderr
    [expected, *_] = seldkit.predict(run, audio, tmp_path / "local")
    assert (tmp_path / "remote" / expected.name).read_text() == expected.read_text() != ""
    result = run_command("predict", audio, "--run", "hf://lab/model@v2", "-o", tmp_path / "remote")
    assert result.returncode == 1 and "Cannot download hf://lab/model@v2" in result.stderr


@pytest.mark.slow
def test_saved_detector_predicts_like_detect(reference, tmp_path):
    audio, weights = (
        reference / "data/recordings/starss22_foa_speech.wav",
        reference / "data/weights/mn10_as_mAP_471.pt",
    )
    [expected, *_] = seldkit.detect(
        audio, tmp_path / "a", tagger_weights=weights, save=tmp_path / "model", settings={"threshold": 0.6}
    )
    [actual, *_] = seldkit.predict(tmp_path / "model", audio, tmp_path / "b")
    assert seldkit.load_model(tmp_path / "model").thresholds.unique().item() == pytest.approx(0.6)
    assert actual.read_text() == expected.read_text() != ""
