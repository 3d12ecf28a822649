"""Compiles CUDA source to machine code, with no GPU.

CuPy's own binding would import all of CuPy, which takes longer than compiling does.
"""

import ctypes
from collections.abc import Sequence
from functools import cache


@cache
def library() -> ctypes.CDLL:
    """Call it once before several threads compile, since its first use is not safe from them."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    found = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    found.nvrtcVersion(ctypes.byref(ctypes.c_int()), ctypes.byref(ctypes.c_int()))
    return found


def compile_source(source: str, options: Sequence[str]) -> bytes:
    nvrtc, program = library(), ctypes.c_void_p()

    def output(kind: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, found := ctypes.create_string_buffer(size.value))
        return found.raw

    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"rows.cu", 0, None, None):
        raise MemoryError("NVRTC cannot start a program")
    try:
        words = (ctypes.c_char_p * len(options))(*(each.encode() for each in options))
        if status := nvrtc.nvrtcCompileProgram(program, len(words), words):
            log = output("ProgramLog").decode(errors="replace")
            raise RuntimeError(f"NVRTC failed with status {status}: {log[:2000]}")
        return output("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
