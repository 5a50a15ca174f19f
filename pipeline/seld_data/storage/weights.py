"""Files of weights, read without ever running pickled code."""

import threading
import warnings
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError
from seld_data.storage.saved_model import FINGERPRINTS_KEY, read_embedded_run_record
from seld_data.storage.unzipped_weights import IgnoredObject, is_legacy_torch_file, read_legacy_torch_file

# What mmengine pickles beside the tensors of a checkpoint: its training history, which holds NumPy arrays.
_MMENGINE_GLOBALS = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
)
_LOAD_LOCK = threading.Lock()  # torch keeps one list of allowed names for all threads


def read_checkpoint(path: Path | str, torch: Any) -> dict[str, Any]:
    """A safetensors or torch file. The caller passes the torch module, since this package does not import it."""
    if not Path(path).is_file():
        raise SeldError(f"There is no weights file {path}.")
    try:
        if str(path).lower().endswith(".safetensors"):
            from safetensors.torch import load_file

            tensors = load_file(path)
            if record := read_embedded_run_record(path):  # a saved model, which is returned in the form of a checkpoint
                fingerprints = {FINGERPRINTS_KEY: tensors.pop(FINGERPRINTS_KEY)} if FINGERPRINTS_KEY in tensors else {}
                return {"state_dict": tensors, "run": record, **fingerprints}
            return tensors
        if is_legacy_torch_file(path):
            return read_legacy_torch_file(path, torch.tensor)
        with warnings.catch_warnings(action="ignore"):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # arbitrary bytes can make an unpickler raise anything
        raise SeldError(
            f"{path} is not a plain file of weights ({type(error).__name__}): it is damaged, of another kind, or holds "
            "pickled objects, which are never run. Supply the tensors alone, as .safetensors or .pth."
        ) from None


def read_tensors(path: Path | str, torch: Any) -> dict[str, Any]:
    """The named tensors, whether they stand alone or inside a training checkpoint."""
    with _LOAD_LOCK, torch.serialization.safe_globals([(IgnoredObject, name) for name in _MMENGINE_GLOBALS]):
        content = read_checkpoint(path, torch)
    state = next((content[key] for key in ("state_dict", "model_state_dict") if key in content), content)
    return {str(key).removeprefix("module."): value for key, value in state.items() if hasattr(value, "shape")}
