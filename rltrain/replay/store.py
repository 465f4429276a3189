"""The names of the transition store, which buffer.py and transitions.py define."""

from rltrain.replay.buffer import Store, column_widths
from rltrain.replay.transitions import Batch

__all__ = ["Batch", "Store", "column_widths"]
