"""Compiles a program to machine code with LLVM, which llvmlite brings along from pip.

    lower.py      turns torch's operators into statements (statements.py, formulas.py)
    simplify.py   removes the work that nothing needs
    fuse.py       gathers statements into kernels, each one pass over its data
    scratch.py    decides where intermediate results lie
    codegen/      writes each kernel as LLVM's text, for this CPU's vector registers
    jit.py        has LLVM turn that text into machine code
    runner.py     calls the kernels in order, on one thread or several

backend.py does these in turn. An operator that cannot be lowered stays with torch.
"""
