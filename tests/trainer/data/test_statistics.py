import pytest

from model_factory import build_test_model
from seld_data.cache import open_cache
from seld_trainer.data.statistics import fit_input_statistics
from support import NAMES, build_cache, write_recording


@pytest.mark.parametrize(("name", "format"), [("salsa", "foa"), ("salsa_mic", "mic"), ("salsa_lite", "mic")])
def test_only_the_spectrograms_of_salsa_are_standardized(tmp_path, name, format):
    write_recording(tmp_path / "data", NAMES[0], 1)
    build_cache(tmp_path / "data", tmp_path / "cache", model=None, features=[name], format=format)
    model = build_test_model("seldnet", format, clip=40, **{format: [name]})
    fit_input_statistics(model, open_cache(tmp_path / "cache", format), NAMES[:1])
    assert (model.mean[4:] == 0).all() and (model.deviation[4:] == 1).all()
    assert (model.mean[:4] != 0).all() and (model.deviation[:4] != 1).all()
