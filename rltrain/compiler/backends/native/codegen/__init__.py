"""Writes kernels in LLVM's intermediate representation (IR).

ir.py         writes a function's instructions, branches and loops
arrays.py     loads and stores the vectors of a matrix
maths.py      builds exp, log, tanh and erf from plain arithmetic
products.py   writes the kernels that are matrix products
loops.py      writes the other kernels, which are loops over rows
driver.py     writes the function that runs a list of kernels on several threads
"""
