"""numba's compiler, less the work that would be thrown away.

Left to itself, numba optimises each function three times and makes machine code of it. It then does so again as part of
each function that calls it. Here that is done once, for the outermost function.
"""

import gc
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _InnerLibrary(JITCodeLibrary):
    """The code of a function that will only be linked into others."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _OuterLibrary(JITCodeLibrary):
    """The code of a kernel or a hook. numba's earlier passes serve to remove reference counts, and it has none."""

    bitcode: bytes  # optimised, but not yet tied to a processor

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)
        self.bitcode = self._final_module.as_bitcode()


class InnerCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _InnerLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        return super().compile_extra(function)


class OuterCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _OuterLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        was_collecting = gc.isenabled()
        gc.disable()  # it would spend an eighth of the time on the compiler's short-lived objects
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()
