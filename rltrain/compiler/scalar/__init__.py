"""Compiles plain arithmetic on single numbers, such as the equations of a plant, for many rows.

tracing.py  ->  symbols.py  ->  kernel.py
runs Python     a graph         machine code, in float64
"""
