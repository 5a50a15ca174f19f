"""Writing one array as Zarr 3 or HDF5, uncompressed and with a checksum.

Zarr's metadata is written here because creating an array through zarr-python costs more than extracting a short
recording. The tests read these arrays back with zarr-python.
"""

import json
import math
import os
from collections.abc import Iterator

import numpy as np
import xxhash

from seld_data.cache import arrays
from seld_data.cache.arrays import DATASET, ZARR_CODECS, format_zarr_chunk_name
from seld_data.features import Variant
from seld_pipeline.spooling import RowSpool

MIN_SYNC_BYTES = 1 << 20  # syncing smaller arrays too makes a corpus of five-second clips 20% slower


def write_array(path: str, spool: RowSpool, variant: Variant, recording: str) -> list[str]:
    """Write the rows of `spool`. Returns the files to sync before renaming it.

    Data that a power failure drops from an unsynced file is detected by the size check or the checksum.
    """
    shape, dtype = (len(spool), *variant.shape), variant.dtype
    attributes = {"recording": recording, "feature": variant.name, "variant": variant.key}
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    chunk_count = max(1, math.ceil(shape[0] * row_bytes / arrays.CHUNK_BYTES))
    chunk_rows = max(1, math.ceil(shape[0] / chunk_count))  # equal chunks, because Zarr pads the last one
    checksum, is_large = xxhash.xxh3_64(), shape[0] * row_bytes >= MIN_SYNC_BYTES

    def iter_chunks() -> Iterator[np.ndarray]:
        for start in range(0, shape[0], chunk_rows):
            chunk = np.ascontiguousarray(spool[start : start + chunk_rows])
            checksum.update(chunk.data)
            yield chunk

    if path.endswith(".h5"):
        import h5py

        try:  # through a Python file, a full disk is an ordinary OSError
            with open(path, "w+b") as raw, h5py.File(raw, "w") as file:
                data = file.create_dataset(DATASET, shape, dtype, track_times=False)
                for index, chunk in enumerate(iter_chunks()):
                    data[index * chunk_rows : index * chunk_rows + len(chunk)] = chunk
                data.attrs.update(attributes | {"xxh3_64": checksum.hexdigest()})
        except SystemError as error:  # h5py wraps the OSError when it writes again to close the file
            raise error.__cause__ or error from None
        return [path] if is_large else []

    os.mkdir(path)
    chunk_paths = []
    for index, chunk in enumerate(iter_chunks()):
        chunk_paths.append(f"{path}/{format_zarr_chunk_name(index, len(shape))}")
        with open(chunk_paths[-1], "wb") as file:
            file.write(chunk.data)
            file.write(bytes((chunk_rows - len(chunk)) * row_bytes))
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *shape[1:]]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "NaN",  # so that zarr-python does not read a missing chunk as silence
        "codecs": ZARR_CODECS,
        "attributes": attributes | {"xxh3_64": checksum.hexdigest()},
    }
    with open(f"{path}/zarr.json", "wb") as file:
        file.write(json.dumps(metadata).encode())
    return chunk_paths if is_large else []
