"""Writing and reading manifests."""

import pytest

from seld_data.corpus.recordings import apply_metadata
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from support import invoke_cli


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "".join(line if line[0] == "#" else line.replace(",", ";") for line in text.splitlines(True)),
        lambda text: "\ufeff" + text.replace("\n", ",,\r\n\r\n"),
        lambda text: text.replace(",", ";").replace(";3;", ";3,0;"),
        lambda text: (
            "My corpus\n" + text.replace(",", "\t").replace("recording", "Recording").replace("\ttest", "\tTEST")
        ),
    ],
)
def test_manifest_variants_from_spreadsheets_are_equivalent(corpus, tmp_path, save):
    path = tmp_path / "m.csv"
    invoke_cli("manifest", corpus, "-o", path, "--classes", "=1+1,<b>x</b>,c")
    assert "'=1+1" in path.read_text()
    path.write_text(save(path.read_text()))
    listed = load_corpus([corpus], classes=["=1+1", "<b>x</b>", "c"])
    assert load_corpus([path]) == apply_metadata(listed, {str(corpus): {"distance_unit": "cm"}})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",test,", ",tset,", "line 10: the split 'tset'"),
        ("\nfold4_room8", "\n../fold4_room8", "cannot name a recording"),
        ("\nfold4_room8", "\nfold4_room9", "listed twice"),
        ("manifest,2", "manifest,3", "format version 3"),
        ("recording,", "", "not a manifest"),
    ],
)
def test_invalid_edits_are_reported_and_not_overwritten(corpus, tmp_path, old, new, message):
    path = tmp_path / "m.csv"
    invoke_cli("manifest", corpus, "-o", path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SeldError, match=message):
        load_corpus([path])
    with pytest.raises(SeldError, match="--force"):
        invoke_cli("manifest", corpus, "-o", path)
