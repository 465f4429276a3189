"""Compiles a program to machine code with LLVM, which llvmlite brings along from pip.

    statements.py   defines the compiler's own language, in which every array is a matrix
    lower.py        turns torch's operators into statements, with norms.py and formulas.py
    simplify.py     removes the work that nothing needs
    fuse.py         gathers statements into kernels, each one pass over its data
    scratch.py      decides where intermediate results lie
    codegen/        writes each kernel as LLVM's text, for the vector registers in cpus.py
    jit.py          has LLVM turn that text into machine code

backend.py takes these steps in turn, and calls the kernels on one thread or several. An operator
that cannot be lowered stays with torch.
"""
