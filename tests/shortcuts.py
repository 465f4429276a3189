"""Decorators that cut the costly parts of a command short, for tests about its other parts."""

from unittest import mock

# A figure is still put together and saved, but its picture is blank.
without_drawing = mock.patch("matplotlib.figure.Figure.draw", lambda figure, renderer: None)


def with_rough_fits(test):
    """Each stage of the search for a model still runs, but the model is a rough one."""
    brief = {"QUICK_ITERATIONS": 3, "ITERATIONS": 8}
    general = {"TRIALS": 1, "STARTS": 2, "ENSEMBLE_SIZE": 2, "MOST_HIDDEN": 1}
    test = mock.patch.multiple("rltrain.control.sysid.search", **general, **brief)(test)
    return mock.patch.multiple("rltrain.control.sysid.linear", ROUNDS=1, DRAWS=2, **brief)(test)
