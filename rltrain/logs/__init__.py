"""Reads logs of past steps from files, for offline training and for fitting a model.

open.py picks the reader for a file, and every reader yields the `Block`s of base.py. logged.py
turns those blocks into the transitions that the replay buffer would hold after live play.

datasets.py has the readers of Minari and HDF5, and table.py has the reader of tables. A table's
cells come from text.py or files.py. columns.py decides which column means what, values.py parses
the cells, time.py finds the clock and its gaps, and episodes.py finds the episodes.
"""
