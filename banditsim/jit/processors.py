"""The processors that code is compiled for: this one, and a few portable ones that cover its whole architecture."""

import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core.codegen import JITCPUCodegen
from numba.core.registry import cpu_target

# The features that LLVM assumes at each level of x86-64, by its names for them.
_LEVEL_2 = "+cx16,+sahf,+popcnt,+crc32,+sse3,+ssse3,+sse4.1,+sse4.2"
_LEVEL_3 = f"{_LEVEL_2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_LEVEL_4 = f"{_LEVEL_3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
_X86_LEVELS = {"x86-64-v4": _LEVEL_4, "x86-64-v3": _LEVEL_3, "x86-64": ""}


class Processor(NamedTuple):
    """As LLVM describes one."""

    triple: str  # the architecture and the operating system
    name: str
    features: str  # such as "+avx2,-avx512f"

    def can_run(self, portable: "Processor") -> bool:
        return set(portable.features.split(",")) <= {"", *self.features.split(",")}


def this_processor() -> Processor:
    """The one that numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can change."""
    return Processor(*cpu_target.target_context.codegen().magic_tuple())


def portable_processors() -> list[Processor]:
    """The fastest comes first. Code for the last runs on every processor of this architecture."""
    triple = llvm.get_process_triple()
    levels = _X86_LEVELS if triple.startswith("x86_64") else {"generic": ""}
    return [Processor(triple, name, features) for name, features in levels.items()]


class _Generator(JITCPUCodegen):
    """numba's code generator, with all of its settings but the processor."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        super().__init__(processor.name)

    def _get_host_cpu_name(self) -> str:
        return self._processor.name

    def _get_host_cpu_features(self) -> str:
        return self._processor.features


@functools.cache
def _generator(processor: Processor) -> Any:
    return _Generator(processor)


def machine_code(bitcode: bytes, processor: Processor) -> bytes:
    """Translate LLVM's intermediate code. Nothing is run, so this machine need not have the processor's features."""
    return _generator(processor)._tm.emit_object(llvm.parse_bitcode(bitcode))
