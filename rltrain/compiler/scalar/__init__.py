"""Compiles plain arithmetic on single numbers, such as a plant's equations, to run on many rows.

tracing.py   runs a Python function on traced numbers, following both sides of each branch
values.py    makes traced numbers and arrays behave as Python's and NumPy's do
library.py   stands in for `math`, NumPy and the built-in functions meanwhile, and
             interpolators.py does so for SciPy's tables and splines
symbols.py   builds the graph of the operations that the function applies
kernel.py    turns a graph into machine code in float64, which loops over a table's rows
matrices.py  adds Jacobians and inverses as loops, whose code does not grow with the matrix
"""
