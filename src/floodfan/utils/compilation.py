"""Kernels that are compiled on first use, cached on disk, and run without the GIL.

numba is imported at the first call of a kernel, so a command that runs none does not wait for it. Modules that emit
instructions therefore take `cgutils`, `types` and `intrinsic` from here.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from floodfan.utils.deferred import Deferred, defer_import


class _CompiledFunction(Deferred):
    @property
    def _numba_type_(self) -> Any:
        """The type of the proxy in compiled code."""
        from numba.core.registry import cpu_target

        target = self.get_target()
        cpu_target.typing_context.refresh()  # an intrinsic's type is registered when it is created
        return cpu_target.typing_context.resolve_value_type(target)


numba = defer_import("numba")
cgutils = defer_import("numba.core.cgutils")
types = defer_import("numba.core.types")


def create_kernel_decorator[Function: Callable[..., Any]](directory: Path) -> Callable[[Function], Function]:
    """Return the decorator for kernels that call code in `directory`."""
    # Read now, so that the digest is that of the code which this process has imported.
    source = b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))
    source_digest = hashlib.sha256(source).hexdigest()[:8]

    def compile_kernel(function: Function) -> Function:
        # numba's cache watches only a kernel's own file. With the directory's digest in the name, an upgrade that
        # changes what the kernel calls cannot run the old machine code.
        function.__qualname__ += f"_{source_digest}"
        return cast(Function, _CompiledFunction(partial(_create_cached_dispatcher, function)))

    return compile_kernel


def compile_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `function` that may allocate and return arrays and lists. Only compiled code can call it."""
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
    return cast(Function, _CompiledFunction(lambda: numba.njit(**options)(function)))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a part of each of its callers."""
    return cast(Function, _CompiledFunction(lambda: numba.njit(inline="always")(function)))


def intrinsic(function: Callable[..., Any], *, prefer_literal: bool = False) -> Any:
    """As `numba.extending.intrinsic`."""
    return _CompiledFunction(lambda: numba.extending.intrinsic(prefer_literal=prefer_literal)(function))


def _create_cached_dispatcher(function: Callable[..., Any]) -> Any:
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # no directory is writable, so every run compiles again
        dispatcher._cache = _define_cache_class()(function)
    return dispatcher


@cache
def _define_cache_class() -> type:
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class KernelCache(FunctionCache):
        def load_overload(self, signature: Any, target_context: Any) -> Any:
            """Load machine code without the compiler's registries, which import scipy.linalg and all of numba.

            The code needs only the runtime. After a cache miss, the compiler loads the registries itself.
            """
            rtsys.initialize(target_context)
            with self._guard_against_spurious_io_errors():
                return self._load_overload(signature, target_context)

    return KernelCache
