"""What a task asks of its plant. Every array has a row for each episode, in the plant's units.

A plant is driven by v, which holds the inputs and then the disturbances, and gives the outputs y.
A `StateModel` also shows its state x, and has constants c for each episode:

    x[t + 1] = following(x[t], v[t], c)        y[t + 1] = measure(x[t + 1], v[t], c)

A dead time that is no whole number of samples changes v within a sample. A sample is therefore
split into spans of time, and v is constant over each span.

The derivatives that apg.py needs are forward differences, (F(z + h) - F(z)) / h, of one sample's
step F. So the user's equations may hold `if` and any NumPy function. Each h is applied to all
samples and episodes at once, so a column of every Jacobian takes a single call of F.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.control.task import Task
from rltrain.policy.base import Controller

# A state's h is this share of its typical size. A smaller share loses digits to rounding, and a
# larger one to the plant's curvature.
RELATIVE_NUDGE = 1e-6
SMALLEST_NUDGE = 1e-10  # This is the h of a state that is mostly zero.
LARGEST_SHARE = 1e-3  # A state in tiny units gets at most this share of its peak in place of that.


class Draws(NamedTuple):
    """What each episode has drawn for the plant itself."""

    seeds: np.ndarray
    starts: np.ndarray
    parameters: np.ndarray
    is_varied: bool  # This is true in training, where a fitted model draws from its ensemble.


class Model(ABC):
    """A plant that plays many episodes in step."""

    is_fast = True  # Hundreds of episodes take little longer than one.
    is_continuous = True  # It can be stepped by a part of a sample.
    variants = 1  # A fitted model has several, which episodes with `is_varied` take by their seed.
    fault = ""  # A model that knows why it last gave NaN says so here.

    def __init__(self, task: Task) -> None:
        self.task = task
        self.remarks: list[str] = []  # A new run shows these as warnings.
        self.objections: list[str] = []  # A new run is refused with these, and a stored one is not.

    @abstractmethod
    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        """Starts the episodes, and returns their outputs under that drive."""

    @abstractmethod
    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        """Holds each drive for its span, and returns the outputs: NaN in an episode that fails."""

    @abstractmethod
    def abandon(self, episodes: np.ndarray) -> None:
        """Stops spending work on the episodes that this mask marks."""

    def delays(self, draws: Draws) -> Any:
        """Returns the plant's own dead times in samples, which the actuators must apply for it."""
        return 0.0

    def logged_controller(self) -> Controller | None:
        """Returns the controller that the plant was under in its log, if the model knows of one."""
        return None

    def loads(self) -> Any:
        """Returns the size of the unmeasured load on each input, if the model knows of one."""
        return 0.0

    def close(self) -> None:  # noqa: B027
        """Frees what the model holds. Most models hold nothing."""


class StateModel(Model):
    """A model whose step is a function of its state, and so has derivatives."""

    is_linear = False  # The Jacobian is the same at every sample.

    @abstractmethod
    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """Returns the states at the start, and each episode's constants."""

    @abstractmethod
    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        """Returns the states after the drive has been held for that span of time."""

    @abstractmethod
    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        """Returns the outputs."""

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        self.x, self.constants = self.first(draws)
        self.start = self.x
        self.past: list[tuple[float, np.ndarray, np.ndarray]] = []
        return self.measure(0.0, self.x, drive, self.constants)

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        self.past.append((time, self.x, drives))
        self.x, outputs = self.sample(time, spans, self.x, drives, self.constants)
        return outputs

    def abandon(self, episodes: np.ndarray) -> None:
        """Puts those episodes back at their start, where the state is finite and easy to step."""
        self.x = np.where(episodes[:, None], self.start, self.x)

    def jacobians(self, spans: Sequence[float], input_nudges: np.ndarray) -> np.ndarray:
        """Returns the Jacobian of each step since `begin`, as [step, episode, argument, result].

        The arguments are the state and then each span's inputs. The results are the next state and
        then the outputs. `input_nudges` holds each input's h.
        """
        past = self.past[:1] if self.is_linear else self.past
        episodes, states = self.x.shape
        past_times, past_x, past_drives = zip(*past, strict=True)
        time = np.repeat(past_times, episodes)
        x = np.concatenate(past_x)
        drives = np.concatenate(past_drives, axis=1)
        constants = np.tile(self.constants, (len(past), 1))
        nominal = np.hstack(self.sample(time, spans, x, drives, constants))

        def difference(argument: np.ndarray, column: int, nudge: float) -> np.ndarray:
            before = argument[:, column].copy()
            argument[:, column] += nudge
            nudged = np.hstack(self.sample(time, spans, x, drives, constants))
            argument[:, column] = before
            return (nudged - nominal) / nudge

        if self.is_linear:  # Any h is exact here, and a large one loses the fewest digits.
            state_nudges = np.ones(states)
        else:  # A median ignores the few episodes that may have diverged.
            changes = np.median(np.abs(nominal[:, :states] - x), axis=0)
            sizes = np.median(np.abs(x), axis=0) + changes
            peaks = np.abs(x).max(axis=0)
            least = np.where(peaks > 0, LARGEST_SHARE * peaks, np.inf).clip(max=SMALLEST_NUDGE)
            state_nudges = RELATIVE_NUDGE * sizes + least
        columns = [difference(x, i, nudge) for i, nudge in enumerate(state_nudges)]
        for drive in drives:
            columns += [difference(drive, j, nudge) for j, nudge in enumerate(input_nudges)]
        found = np.nan_to_num(np.stack(columns, axis=1), posinf=0, neginf=0)
        found = found.reshape(len(past), episodes, *found.shape[1:])
        return np.broadcast_to(found, (len(self.past), *found.shape[1:]))

    def sample(
        self, time: Any, spans: Sequence[float], x: np.ndarray, drives: Any, constants: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the states and the outputs after one sample."""
        for span, drive in zip(spans, drives, strict=True):
            x = self.following(time, span, x, drive, constants)
            time = time + span  # This makes a new array, where += would change the caller's.
        return x, self.measure(time, x, drives[-1], constants)
