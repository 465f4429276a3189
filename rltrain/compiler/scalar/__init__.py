"""Compiles plain arithmetic on single numbers, such as a plant's equations, to run on many rows.

tracing.py   runs a Python function on symbols, following both sides of each branch
symbols.py   builds the graph of the operations that the function applies
kernel.py    turns a graph into machine code in float64, which loops over a table's rows
"""
