"""Compiling with Numba: cached on disk, and announced when it really happens."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import register_jitable

log = logging.getLogger(__name__)

TARGET = cpu_target.target_context.codegen().magic_tuple()  # the triple, the CPU and its features

# For functions that only compiled code calls. They are cached as part of their callers.
_INNER = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
inner: Any = register_jitable(**_INNER)
inline: Any = register_jitable(**_INNER, forceinline=True)
intrinsic: Any = numba.extending.intrinsic  # its type hints count the typing context as an argument


@cache
def _hash_sources(directory: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.glob("*.py")))).hexdigest()


@cache
def _log_compilation() -> None:
    log.info("Compiling the CPU kernels for this machine. This can take a minute; later runs reuse them.")


class _Cache(FunctionCache):
    """Numba's cache notices edits to a function's own file only; this also watches its directory and ours.

    Each kind of CPU has its own files, since the machines of a cluster may write to one directory at once.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        sources = _hash_sources(Path(inspect.getfile(function)).parent), _hash_sources(Path(__file__).parent)
        name = f"{self._impl.filename_base}.{hashlib.sha256(repr(TARGET).encode()).hexdigest()[:8]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, sources)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            loaded = super().load_overload(sig, target_context)
        except Exception:  # a damaged file, or one that names classes from another version
            loaded = None
            with suppress(OSError):
                self.flush()
        if loaded is None:
            _log_compilation()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk should cost a compilation, not the run
            super().save_overload(sig, data)


def _attach_cache(compiled: Any, function: Callable[..., Any]) -> Any:
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:
        _warn_uncached()
    return compiled


@cache
def _warn_uncached() -> None:
    log.warning("Every run will compile the CPU kernels. Set NUMBA_CACHE_DIR to a writable directory.")


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit` with this cache, without the GIL, and with NumPy's division. Takes njit's options."""
    if function is None:
        return lambda function: jit(function, **options)
    return _attach_cache(numba.njit(function, nogil=True, error_model="numpy", **options), function)


def compile_callback(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` as a C function that takes these Numba types and returns nothing."""
    options = {"error_model": "numpy", "_nrt": False}
    callback = _attach_cache(CFunc(function, (arguments, numba.void), locals={}, options=options), function)
    callback.compile()
    return callback
