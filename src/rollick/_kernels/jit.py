"""The one way to compile a kernel. Importing this imports numba, so import kernels where they are used."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache


class _DispensableCache(FunctionCache):
    """numba's cache on disk, but a damaged file or a full disk costs only the time to compile."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # a new index, so that the next save can mend the cache
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(sig, data)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile ``function`` at its first call, and cache the result on disk if any folder is writable.

    numba hashes only the defining file, so keep a kernel's callees in that file.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # a read-only install and no cache folder
        compiled._cache = _DispensableCache(function)  # where cache=True would put numba's own
    return cast(Function, compiled)
