"""Decorators that cut the costly parts of a command short, for tests about its other parts."""

import copy
from unittest import mock

# A figure is still put together and saved, but its picture is blank.
without_drawing = mock.patch("matplotlib.figure.Figure.draw", lambda figure, renderer: None)


def with_rough_fits(test):
    """Each stage of the search for a model still runs, but the model is a rough one."""
    brief = {"QUICK_ITERATIONS": 3, "ITERATIONS": 8}
    general = {"TRIALS": 1, "STARTS": 2, "ENSEMBLE_SIZE": 2, "MOST_HIDDEN": 1}
    test = mock.patch.multiple("rltrain.control.sysid.search", **general, **brief)(test)
    return mock.patch.multiple("rltrain.control.sysid.linear", ROUNDS=1, DRAWS=2, **brief)(test)


def _keep(selection):
    selection.kept = copy.deepcopy(selection.policy.state_dict())
    selection.gate = 0.01 * (selection.candidate.law.action_size > 1)


# Model selection keeps every network that it tries, so that one is there to be tested. With several
# inputs it has a gate.
keeping_the_network = mock.patch(
    "rltrain.control.selection.ModelSelection._try",
    _keep,
)
