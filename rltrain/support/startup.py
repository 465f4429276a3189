"""Shortens the start and the end of a command, a good part of which is Python's garbage collector.

Importing torch makes half a million objects that live for ever, and the collector would look them
over many times.
"""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_owns_the_process = False


def own_the_process() -> None:
    """Allows `importing` to act. A program that calls rltrain keeps its collector as it is."""
    global _owns_the_process
    _owns_the_process = True
    atexit.register(_skip_last_collections)


def _skip_last_collections() -> None:
    gc.collect()  # This flushes the files that the user's code has left open.
    gc.freeze()


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the collector, and afterwards hides all that has been made so far from it."""
    if not _owns_the_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
