"""Keeps what a simulator sets for the whole process apart from the trainer and other simulators.

Every call of a simulator goes through its `Boundary`. The modes that it has set, such as torch's
default type or the working directory, are put in place before the call and taken back after it.
The trainer never uses the global random generators, so they change hands only when another
simulator is called.
"""

import random
import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rltrain.support import modes
from rltrain.support.errors import RunFailed
from rltrain.support.signals import waiting

Result = TypeVar("Result")


class Boundary:
    holder: ClassVar["Boundary | None"] = None  # whose states the global generators have
    callers: ClassVar[tuple[Any, ...]] = ()  # what they were before any simulator held them

    def __init__(self, own: modes.Modes) -> None:
        self.outside = modes.read()
        # A simulator from the calling program expects that program's modes.
        self.own = modes.changed(modes.STANDARD, self.outside) | own
        # NumPy's state is slow to copy, so each simulator has a generator that is put in its place.
        self.numpys = np.random.MT19937(0)
        self.states: list[Any] = []  # of Python's and torch's

    def seed(self, seed: int) -> None:
        """For a simulator that draws from `random`, `np.random` or torch's global generator."""
        self.outside = modes.read()  # the trainer changes its modes only between episodes
        self._take_generators()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):  # with NumPy's seed it would repeat NumPy's bits
            torch.default_generator.manual_seed(~seed % 2**32)

    def call(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        if self.own:
            modes.write(modes.changed(self.outside, self.own))
        try:
            return self._run(function, *args, **kwargs)
        finally:
            self.restore_modes()

    def call_again(self, function: Callable[..., Result], *args: Any) -> Result:
        """For a step like those before. If they set no mode, reading the modes is not worth it."""
        return self.call(function, *args) if self.own else self._run(function, *args)

    def restore_modes(self) -> None:
        """Takes back those that the simulator has set, and keeps them for its next call."""
        if (inside := modes.read()) != self.outside or self.own:
            self.own = modes.changed(self.outside, inside)
            modes.write(modes.changed(inside, self.outside))
            self.outside = modes.read()

    def _run(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        self._take_generators()
        with waiting:
            return without_exit(function, *args, **kwargs)

    def release(self) -> None:
        """Gives the generators back to the calling program."""
        if Boundary.holder is self:
            self.states, Boundary.holder = _states(), None
            states, numpys, numpy_state = Boundary.callers
            _set_states(states)
            set_bit_generator(numpys)
            np.random.set_state(numpy_state)

    def _take_generators(self) -> None:
        if Boundary.holder is not self:
            if Boundary.holder:
                Boundary.holder.states = _states()
            else:
                numpys = get_bit_generator(), np.random.get_state(legacy=False)
                Boundary.callers = _states(), *numpys
            Boundary.holder = self
            _set_states(self.states)
        # This drops a spare Gaussian draw. Doing it at every call makes a change of hands harmless.
        set_bit_generator(self.numpys)

    def aside(self, function: Callable[[], Result]) -> Result:
        """A call whose random draws are forgotten."""
        self.outside = modes.read()
        self._take_generators()
        states, numpy_state = _states(), self.numpys.state
        try:
            return self.call(function)
        finally:
            _set_states(states)
            self.numpys.state = numpy_state


def without_exit(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    try:
        return function(*args, **kwargs)
    except SystemExit as exit:
        raise RunFailed(
            f"your code called sys.exit({exit.code!r}). Make it return or raise."
        ) from None


def _states() -> list[Any]:
    torch = sys.modules.get("torch")
    return [random.getstate(), torch.get_rng_state()] if torch else [random.getstate()]


def _set_states(states: list[Any]) -> None:
    if states:
        random.setstate(states[0])
    if states[1:]:
        sys.modules["torch"].set_rng_state(states[1])
