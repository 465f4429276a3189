"""Keeps what a simulator sets for the whole process apart from the trainer and other simulators.

Any code can change the process's *modes*: its working directory, and NumPy's and torch's global
switches. Any code can also draw from the global random generators. So every call of a simulator
goes through its `Boundary`, which puts the simulator's modes in place before the call and takes
them back after it. The trainer never uses the global generators, so those are swapped only when
another simulator is called.

This module never imports torch. Until other code imports it, torch's modes cannot have changed.
"""

import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rltrain.support.errors import RunFailed
from rltrain.support.signals import signals_held, waiting

T = TypeVar("T")
Modes = dict[str, Any]
# A new process has these modes, and training is written for them.
STANDARD: Modes = {
    "numpy_errors": {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    "flushes_denormals": False,
    "dtype": "torch.float32",
    "device": "cpu",
    "gradients": True,
    "autocast": False,
    "deterministic": False,
    "anomalies": False,
    "matmul_precisions": ("none", "none"),
}


class Boundary:
    """Calls one simulator's code with its own modes and its own global random generators."""

    # The global generators have the states of this boundary, or else those of the calling program.
    holder: ClassVar["Boundary | None"] = None
    # While a boundary holds the generators, the calling program's states wait here.
    callers_states: ClassVar["_States"]
    callers_numpy: ClassVar[tuple[Any, Any]]

    def __init__(self, own: Modes) -> None:
        """`own` has the modes that the simulator is already known to set."""
        self.outside = read()
        # A simulator from the calling program expects that program's modes.
        self.own = changed(STANDARD, self.outside) | own
        # NumPy's state is slow to copy, so the whole generator is swapped instead.
        self.numpy_generator = np.random.MT19937(0)
        self.states: _States | None = None

    def seed(self, seed: int) -> None:
        """Seeds `random`, `np.random` and torch's global generator for this simulator."""
        self.outside = read()  # The trainer changes its modes only between episodes.
        self._take_generators()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch = sys.modules.get("torch")
        if torch:  # With NumPy's seed, torch would draw the same bits as NumPy.
            torch.default_generator.manual_seed(~seed % 2**32)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Calls the simulator's code, and then takes back any mode that it has set."""
        if self.own:
            write(changed(self.outside, self.own))
        try:
            return self._run(function, *args)
        finally:
            self.restore_modes()

    def call_again(self, function: Callable[..., T], *args: Any) -> T:
        """Is a quicker `call` for repeated steps: if none has set a mode, the modes are not read.

        The caller makes up for that with `restore_modes` after the last step.
        """
        return self.call(function, *args) if self.own else self._run(function, *args)

    def call_without_drawing(self, function: Callable[[], T]) -> T:
        """Calls the simulator's code, and then rewinds the global generators."""
        self.outside = read()
        self._take_generators()
        states = _States.now()
        numpy_state = self.numpy_generator.state
        try:
            return self.call(function)
        finally:
            states.restore()
            self.numpy_generator.state = numpy_state

    def restore_modes(self) -> None:
        """Takes back the modes that the simulator has set, and keeps them for its next call."""
        inside = read()
        if inside != self.outside or self.own:
            self.own = changed(self.outside, inside)
            write(changed(inside, self.outside))
            self.outside = read()

    def close(self, close: Callable[[], object]) -> None:
        """Calls the simulator's `close`. No signal interrupts it, as it may turn a rig off."""
        with signals_held():
            self.seed(0)
            try:
                self.call(close)
            except Exception:  # An error in closing must not hide how the run itself ended.
                traceback.print_exc()
            finally:
                self.release()

    def release(self) -> None:
        """Gives the global generators back to the calling program."""
        if Boundary.holder is self:
            self.states = _States.now()
            Boundary.holder = None
            Boundary.callers_states.restore()
            generator, state = Boundary.callers_numpy
            set_bit_generator(generator)
            np.random.set_state(state)

    def _run(self, function: Callable[..., T], *args: Any) -> T:
        self._take_generators()
        with waiting:
            try:
                return function(*args)
            except SystemExit as exit:
                raise RunFailed(
                    f"your code called sys.exit({exit.code!r}). Make it return or raise."
                ) from None

    def _take_generators(self) -> None:
        if Boundary.holder is not self:
            if Boundary.holder:
                Boundary.holder.states = _States.now()
            else:
                Boundary.callers_states = _States.now()
                Boundary.callers_numpy = (get_bit_generator(), np.random.get_state(legacy=False))
            Boundary.holder = self
            if self.states:
                self.states.restore()
        # Setting the generator drops NumPy's spare Gaussian draw. It is set at every call, so that
        # a simulator's draws do not depend on whether another simulator ran in between.
        set_bit_generator(self.numpy_generator)


class _States(NamedTuple):
    """The states of Python's global generator and, if it has been imported, of torch's."""

    python: Any
    torch: Any

    @classmethod
    def now(cls) -> "_States":
        torch = sys.modules.get("torch")
        return cls(python=random.getstate(), torch=torch.get_rng_state() if torch else None)

    def restore(self) -> None:
        random.setstate(self.python)
        if self.torch is not None:
            sys.modules["torch"].set_rng_state(self.torch)


@contextmanager
def standard(threads: int) -> Iterator[None]:
    """Sets the standard modes for a while, and then gives the calling program its own back."""
    callers = read()
    write(changed(callers, STANDARD | {"threads": threads}))
    try:
        yield
    finally:
        write(changed(read(), callers))


def read() -> Modes:
    """Returns the present modes. It may run after every step, so it must stay quick."""
    modes = STANDARD | {
        "numpy_errors": np.geterr(),
        "flushes_denormals": sys.float_info.min / 2 == 0,
    }
    try:  # noqa: SIM105
        modes["folder"] = os.getcwd()  # noqa: PTH109
    except OSError:  # The working directory has been deleted.
        pass
    torch = sys.modules.get("torch")
    if torch:
        sample = torch.empty(0)
        modes["dtype"] = str(sample.dtype)
        modes["device"] = "cpu" if sample.is_cpu else str(sample.device)
        modes["gradients"] = torch.is_grad_enabled()
        modes["autocast"] = torch.is_autocast_enabled("cpu")
        modes["deterministic"] = torch.are_deterministic_algorithms_enabled()
        modes["anomalies"] = torch.is_anomaly_enabled()
        modes["matmul_precisions"] = (
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,
        )
        modes["threads"] = torch.get_num_threads()
    return modes


def changed(before: Modes, after: Modes) -> Modes:
    """Returns the new values of the modes that differ."""
    return {name: value for name, value in after.items() if before.get(name, value) != value}


def write(modes: Modes) -> None:
    """Sets these modes for the process."""
    torch = sys.modules.get("torch")
    for name, value in modes.items():
        if name == "folder":
            with suppress(OSError):  # The folder has been renamed or deleted.
                os.chdir(value)
        elif name == "numpy_errors":
            np.seterr(**value)
        elif torch:
            _torch_setters(torch)[name](value)


@cache
def _torch_setters(torch: Any) -> dict[str, Callable[[Any], Any]]:
    def set_matmul_precisions(precisions: tuple[str, str]) -> None:
        cuda, mkldnn = precisions
        # torch keeps an older switch beside these two, and complains if they disagree.
        torch.set_float32_matmul_precision("high" if cuda == "tf32" else "highest")
        torch.backends.cuda.matmul.fp32_precision = cuda
        torch.backends.mkldnn.matmul.fp32_precision = mkldnn

    return {
        "flushes_denormals": torch.set_flush_denormal,
        "dtype": lambda name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
        "device": lambda name: torch.set_default_device(None if name == "cpu" else name),
        "gradients": torch.set_grad_enabled,
        "autocast": lambda is_on: torch.set_autocast_enabled("cpu", is_on),
        "deterministic": torch.use_deterministic_algorithms,
        "anomalies": torch.set_anomaly_enabled,
        "matmul_precisions": set_matmul_precisions,
        "threads": torch.set_num_threads,
    }
