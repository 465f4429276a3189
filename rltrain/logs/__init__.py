"""Transitions from files, with a reader for each format.

A reader gives its file as `Block`s of rows. transitions.py turns the blocks into what replay would
hold had the same steps been played live.

A table passes through files.py and text.py (its cells), columns.py (which column means what),
cells.py, times.py and formula.py (their values), clock.py and ends.py (gaps and episodes).
table.py puts those together.
"""
