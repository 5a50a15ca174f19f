import pytest

import seldkit


@pytest.mark.parametrize("subdirectory", ["", "predictions"])
def test_an_export_keeps_the_class_order_of_its_source(tmp_path, subdirectory):
    for name, classes, class_index in (("labels", "door\nbell\n", 0), ("found", "bell\ndoor\n", 1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "classes.txt").write_text(classes)
        rows = "".join(f"{frame},{class_index},120,10\n" for frame in range(30))
        (tmp_path / name / "take.csv").write_text("frame,class,azimuth,elevation\n" + rows)
    seldkit.export(tmp_path / "found", tmp_path / "export", 2023)
    scores = seldkit.score(ref=tmp_path / "labels", pred=tmp_path / "export" / subdirectory)
    assert scores["official"]["micro"]["F"] == pytest.approx(1)
    assert [path.name for path in (tmp_path / "export/predictions").iterdir()] == ["take.csv"]
