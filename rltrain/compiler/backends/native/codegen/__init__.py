"""Writes kernels in LLVM's intermediate representation (IR). ir.py is the pen."""
