"""Sound event localization and detection. This module is the whole documented API; docs/quick-start.md introduces it.

    import seldkit

    cache = seldkit.cache_features("data/demo", "features_cache/demo", model="swift")
    run = seldkit.train("swift", cache, steps=400)
    seldkit.score(run)

Each name is imported when it is first used, so `import seldkit` loads neither torch nor Dask. Angles are in degrees,
distances in metres, and a label frame lasts 100 ms. Invalid input raises `SeldError`.
"""

import ast
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    raise ImportError("seldkit does not run on Windows itself. Use WSL: run `wsl --install`, then install it there.")

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_MODULES = {
    alias.name: str(node.module) for node in _STUB.body if isinstance(node, ast.ImportFrom) for alias in node.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'seldkit' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
