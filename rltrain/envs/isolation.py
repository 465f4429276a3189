"""Keeps what a simulator sets for the whole process apart from the trainer and other simulators.

Every call of a simulator goes through its `Boundary`. The modes that it has set, such as torch's
default type or the working directory, are put in place before the call and taken back after it.
The trainer never uses the global random generators, so they change hands only when another
simulator is called.

What any code can set for the whole process: its directory, and NumPy's and torch's modes.

torch is never imported here. Until someone else imports it, its modes cannot have changed.
"""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rltrain.support.errors import RunFailed
from rltrain.support.signals import waiting

Modes = dict[str, Any]
# How a new process stands, which is what training is written for.
STANDARD: Modes = {
    "numpy_errors": {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    "flushes_denormals": False,
    "dtype": "torch.float32",
    "device": "cpu",
    "gradients": True,
    "autocast": False,
    "deterministic": False,
    "anomalies": False,
    "products": ("none", "none"),
}


def read() -> Modes:
    """It runs after every step of a simulator, so it must stay quick."""
    modes = STANDARD | {
        "numpy_errors": np.geterr(),
        "flushes_denormals": sys.float_info.min / 2 == 0,
    }
    try:  # noqa: SIM105
        modes["folder"] = os.getcwd()  # noqa: PTH109
    except OSError:  # it has been deleted
        pass
    if torch := sys.modules.get("torch"):
        sample, backends = torch.empty(0), torch.backends
        modes["dtype"] = str(sample.dtype)
        modes["device"] = "cpu" if sample.is_cpu else str(sample.device)
        modes["gradients"] = torch.is_grad_enabled()
        modes["autocast"] = torch.is_autocast_enabled("cpu")
        modes["deterministic"] = torch.are_deterministic_algorithms_enabled()
        modes["anomalies"] = torch.is_anomaly_enabled()
        modes["products"] = (
            backends.cuda.matmul.fp32_precision,
            backends.mkldnn.matmul.fp32_precision,
        )
        modes["threads"] = torch.get_num_threads()
    return modes


def changed(before: Modes, after: Modes) -> Modes:
    """The new values of those that differ."""
    return {name: value for name, value in after.items() if before.get(name, value) != value}


def write(modes: Modes) -> None:
    for name, value in modes.items():
        if name == "folder":
            with suppress(OSError):  # it has been renamed or deleted
                os.chdir(value)
        elif name == "numpy_errors":
            np.seterr(**value)
        elif torch := sys.modules.get("torch"):
            _torch_setters(torch)[name](value)


@contextmanager
def standard(threads: int) -> Iterator[None]:
    """A calling program may have other modes, and gets them back."""
    callers = read()
    write(changed(callers, STANDARD | {"threads": threads}))
    try:
        yield
    finally:
        write(changed(read(), callers))


@cache
def _torch_setters(torch: Any) -> dict[str, Callable[[Any], Any]]:
    def products(precisions: tuple[str, str]) -> None:
        # torch keeps an older switch beside these two, and complains if they disagree.
        torch.set_float32_matmul_precision("high" if precisions[0] == "tf32" else "highest")
        backends = torch.backends
        backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision = precisions

    return {
        "flushes_denormals": torch.set_flush_denormal,
        "dtype": lambda name: torch.set_default_dtype(getattr(torch, name.partition(".")[2])),
        "device": lambda name: torch.set_default_device(None if name == "cpu" else name),
        "gradients": torch.set_grad_enabled,
        "autocast": lambda is_on: torch.set_autocast_enabled("cpu", is_on),
        "deterministic": torch.use_deterministic_algorithms,
        "anomalies": torch.set_anomaly_enabled,
        "products": products,
        "threads": torch.set_num_threads,
    }


Result = TypeVar("Result")


class Boundary:
    holder: ClassVar["Boundary | None"] = None  # whose states the global generators have
    callers: ClassVar[tuple[Any, ...]] = ()  # what they were before any simulator held them

    def __init__(self, own: Modes) -> None:
        self.outside = read()
        # A simulator from the calling program expects that program's modes.
        self.own = changed(STANDARD, self.outside) | own
        # NumPy's state is slow to copy, so each simulator has a generator that is put in its place.
        self.numpys = np.random.MT19937(0)
        self.states: list[Any] = []  # of Python's and torch's

    def seed(self, seed: int) -> None:
        """For a simulator that draws from `random`, `np.random` or torch's global generator."""
        self.outside = read()  # the trainer changes its modes only between episodes
        self._take_generators()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):  # with NumPy's seed it would repeat NumPy's bits
            torch.default_generator.manual_seed(~seed % 2**32)

    def call(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        if self.own:
            write(changed(self.outside, self.own))
        try:
            return self._run(function, *args, **kwargs)
        finally:
            self.restore_modes()

    def call_again(self, function: Callable[..., Result], *args: Any) -> Result:
        """For a step like those before. If they set no mode, reading the modes is not worth it."""
        return self.call(function, *args) if self.own else self._run(function, *args)

    def restore_modes(self) -> None:
        """Takes back those that the simulator has set, and keeps them for its next call."""
        if (inside := read()) != self.outside or self.own:
            self.own = changed(self.outside, inside)
            write(changed(inside, self.outside))
            self.outside = read()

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
        self.outside = read()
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
