"""The kinds of CPU that code is written for. One is chosen by its features, never by timing."""

from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm


class Cpu(NamedTuple):
    name: str  # as LLVM knows it
    lanes: int  # floats in a vector register
    # A product's tile, in rows and in vectors across. It fills the registers, but for those that
    # hold a row of one operand and an element of the other.
    tile_rows: int
    tile_vectors: int
    features: str = ""


AVX512 = Cpu("x86-64-v4", lanes=16, tile_rows=6, tile_vectors=4, features="+prfchw")
AVX2 = Cpu("x86-64-v3", lanes=8, tile_rows=6, tile_vectors=2, features="+prfchw")
NEON = Cpu("generic", lanes=4, tile_rows=6, tile_vectors=4)
OTHER = Cpu("generic", lanes=4, tile_rows=4, tile_vectors=2)


@cache
def this_cpu() -> Cpu:
    architecture = llvm.get_process_triple().partition("-")[0]
    if architecture != "x86_64":
        return NEON if architecture in ("aarch64", "arm64") else OTHER
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if not {"avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c"} <= features:
        return OTHER
    return AVX512 if {f"avx512{x}" for x in ("f", "bw", "cd", "dq", "vl")} <= features else AVX2
