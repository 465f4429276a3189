"""The kinds of CPU that code is written for.

A kind is chosen by the CPU's features and never by timing, so one machine always gets one result.
"""

from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm


class Cpu(NamedTuple):
    """A kind of CPU, with the size of a matrix product's tile on it (see codegen/products.py).

    A tile takes `tile_rows * tile_vectors` registers. `tile_vectors` more hold a row of one
    operand, and one more holds an element of the other. The sum must fit the CPU's registers.
    """

    name: str  # as LLVM knows it
    lanes: int  # floats in a vector register
    tile_rows: int
    tile_vectors: int
    features: str = ""  # those that the name does not imply; prfchw is prefetching to write


# AVX-512 and NEON have 32 vector registers, and use 29. AVX2 has 16, and uses 15.
AVX512 = Cpu("x86-64-v4", lanes=16, tile_rows=6, tile_vectors=4, features="+prfchw")
AVX2 = Cpu("x86-64-v3", lanes=8, tile_rows=6, tile_vectors=2, features="+prfchw")
NEON = Cpu("generic", lanes=4, tile_rows=6, tile_vectors=4)
OTHER = Cpu("generic", lanes=4, tile_rows=4, tile_vectors=2)

# LLVM may use all of these features for the levels that AVX2 and AVX512 name.
AVX2_FEATURES = {"avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c"}
AVX512_FEATURES = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@cache
def this_cpu() -> Cpu:
    architecture = llvm.get_process_triple().partition("-")[0]
    if architecture != "x86_64":
        return NEON if architecture in ("aarch64", "arm64") else OTHER
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if not features.issuperset(AVX2_FEATURES):
        return OTHER
    return AVX512 if features.issuperset(AVX512_FEATURES) else AVX2
