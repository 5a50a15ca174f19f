"""torch's older file layout, which is not a zip archive. OpenMMLab publishes its detectors in it.

torch 2.16 opens such a file only by running the code that it pickles. Here no name in the file is ever imported or
called: tensors become NumPy arrays, dicts stay dicts, and every other object becomes an empty `IgnoredObject`.

The file holds five pickles: a magic number, a version, the machine's sizes, the content, and the keys of the storages.
Each storage then follows as its number of values, in eight bytes, and the values. A tensor is a view of a storage.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_MAGIC_BYTES = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
_DTYPES = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?"}


class IgnoredObject:
    """A placeholder for a class or a function that a file names, so that it is neither imported nor called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _StorageView(NamedTuple):
    storage: str
    offset: int  # in values, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def extract_from_storage(self, values: np.ndarray) -> np.ndarray:
        """Indexing raises IndexError if the view exceeds `values`, as in a truncated file."""
        axes = np.indices(self.shape, sparse=True)
        return values[self.offset + sum(axis * stride for axis, stride in zip(axes, self.strides, strict=True))]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # by storage key

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return _DTYPES[name.removesuffix("Storage")]
        return {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _StorageView(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }.get(f"{module}.{name}", IgnoredObject)

    def persistent_load(self, storage: Any) -> str:
        _, dtype, key, *_ = storage
        self.dtypes[key] = np.dtype(dtype)
        return key


def is_legacy_torch_file(path: Path | str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC_BYTES)) == _MAGIC_BYTES


def read_legacy_torch_file(path: Path | str, to_tensor: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """The file's dict. Tensors in it, and in the dicts directly inside it, are made with `to_tensor`."""
    with open(path, "rb") as file:
        for _ in range(3):  # the magic number, the version and the sizes
            _Unpickler(file).load()
        reader = _Unpickler(file)
        content, keys = reader.load(), _Unpickler(file).load()
        storages = {key: np.fromfile(file, reader.dtypes[key], int.from_bytes(file.read(8), "little")) for key in keys}

    def convert_views_to_tensors(value: Any, depth: int) -> Any:
        if isinstance(value, _StorageView):
            return to_tensor(value.extract_from_storage(storages[value.storage]))
        if isinstance(value, dict) and depth:
            return {name: convert_views_to_tensors(part, depth - 1) for name, part in value.items()}
        return value

    return convert_views_to_tensors(dict(content), 2)
