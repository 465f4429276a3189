"""Exploration noise for a batch of copies, in units of the action range scaled to [-1, 1]."""

import math
from typing import Any

import numpy as np

from rltrain.config.schema import Noise, OUNoise
from rltrain.support.arrays import Array, beside, library_of, limited

LOWEST, HIGHEST = np.array(-1.0), np.array(1.0)  # NumPy would convert plain numbers at every step
MOST_DRAWN_AHEAD = 2**22  # numbers, for all copies together


class Exploration:
    """Uniform actions for warm-up, then white Gaussian noise. Subclasses colour the noise."""

    def __init__(
        self, settings: Noise | OUNoise, shape: tuple[int, int], seed: int, length: int = 0
    ) -> None:
        """`shape` is the copies and the size of an action."""
        self.settings, self.shape = settings, shape
        self.rng = np.random.default_rng(seed)
        # What each copy's process carries from step to step, and how many steps of it are unused.
        self.memory = np.zeros((shape[0], length, shape[1]))
        self.unused = np.zeros(shape[0], int)

    def random(self) -> np.ndarray:
        return self.rng.uniform(-1, 1, self.shape).astype(np.float32)

    def noise_free(self, outputs: Array) -> Array:
        """The actions in the actor's outputs."""
        return outputs

    def perturb(self, outputs: Array, steps_after_warmup: int) -> Array:
        noise = self.sigma(steps_after_warmup) * self.draw()
        if isinstance(outputs, np.ndarray):
            return limited(outputs + noise, LOWEST, HIGHEST).astype(np.float32)
        return (outputs + beside(noise, outputs)).clip(-1, 1).float()

    def sigma(self, steps_after_warmup: int) -> float:
        s = self.settings
        if s.final_sigma is None or s.decay_steps is None:
            return s.sigma
        return s.sigma + (s.final_sigma - s.sigma) * min(1, steps_after_warmup / s.decay_steps)

    def draw(self) -> np.ndarray:
        return self.rng.standard_normal(self.shape)

    def new_episodes(self, copies: np.ndarray) -> None:
        self.memory[copies] = self.unused[copies] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state, "memory": self.memory, "unused": self.unused}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        # A run whose time limit has changed draws sequences of another length.
        kept = min(self.memory.shape[1], state["memory"].shape[1])
        self.unused = np.minimum(state["unused"], kept)
        if kept:
            self.memory[:, -kept:] = state["memory"][:, -kept:]


class Sampling(Exploration):
    """For an actor that gives a Gaussian's means and standard deviations: tanh of a draw."""

    def noise_free(self, outputs: Array) -> Array:
        return library_of(outputs).tanh(outputs[:, : self.shape[1]])

    def perturb(self, outputs: Array, steps_after_warmup: int) -> Array:
        mean, std = outputs[:, : self.shape[1]], outputs[:, self.shape[1] :]
        return _as_float32(library_of(outputs).tanh(mean + std * beside(self.draw(), outputs)))


class OrnsteinUhlenbeck(Exploration):
    """dx = -theta x dt + sqrt(dt) N(0, 1), from x = 0 at each episode."""

    settings: OUNoise

    def draw(self) -> np.ndarray:
        x, theta, dt = self.memory[:, 0], self.settings.theta, self.settings.dt
        self.memory[:, 0] = x = x - theta * x * dt + math.sqrt(dt) * super().draw()
        return x


class Pink(Exploration):
    """Unit-variance noise whose power falls as 1/f, drawn an episode at a time."""

    def __init__(
        self, settings: Noise | OUNoise, shape: tuple[int, int], seed: int, length: int
    ) -> None:
        super().__init__(settings, shape, seed, length)
        self.length, self.copies = length, np.arange(shape[0])
        # The constant term gets the power of the lowest frequency.
        frequencies = np.maximum(np.abs(np.fft.fftfreq(length)), 1 / length)
        gain = np.sqrt(1 / frequencies / np.mean(1 / frequencies))
        self.gain = gain[: length // 2 + 1, None]

    def sequences(self, count: int) -> np.ndarray:
        white = self.rng.standard_normal((count, self.length, self.shape[1]))
        return np.fft.irfft(np.fft.rfft(white, axis=1) * self.gain, self.length, 1)

    def draw(self) -> np.ndarray:
        if len(due := (self.unused == 0).nonzero()[0]):
            self.memory[due] = self.sequences(len(due))
            self.unused[due] = self.length
        x = self.memory[self.copies, -self.unused]
        self.unused -= 1
        return x


class RepeatedActions(Pink):
    """Pink noise, and now and then a random action that is held for a while.

    A policy steers against noise, so one that has settled for too little, such as hovering in
    place of landing, stays as it is. It cannot steer against a held action. Holds begin once an
    episode has lasted its full time, or a plant that falls over would never learn to stay up.
    """

    DURATIONS = 0.01, 0.1  # of a hold, as shares of an episode
    HOLDS = 20  # that start in an episode's time, at a sigma of 1 and in warm-up

    def __init__(
        self, settings: Noise, shape: tuple[int, int], seed: int, length: int, is_machine: bool
    ) -> None:
        """A real machine gets no holds, since nothing would control it meanwhile."""
        super().__init__(settings, shape, seed, length)
        self.held, self.steps_left = np.zeros(shape, np.float32), np.zeros(shape[0], int)
        self.has_lasted, self.is_machine = False, is_machine

    def random(self) -> np.ndarray:
        """White noise alone would average out."""
        self.draw()  # which counts the episode's steps
        return self._with_holds(super().random(), sigma=1.0)

    def perturb(self, outputs: Array, steps_after_warmup: int) -> Array:
        actions = super().perturb(outputs, steps_after_warmup)
        return self._with_holds(actions, self.sigma(steps_after_warmup))

    def _with_holds(self, actions: Array, sigma: float) -> Array:
        if self.is_machine or not self.has_lasted:
            self.has_lasted = not self.unused.all()
            return actions
        chance = self.HOLDS * sigma / self.length
        starts = (self.steps_left == 0) & (self.rng.random(self.shape[0]) < chance)
        if count := np.count_nonzero(starts):
            shortest, longest = np.log(self.DURATIONS)
            shares = np.exp(self.rng.uniform(shortest, longest, count))
            self.steps_left[starts] = np.ceil(shares * self.length)
            self.held[starts] = self.rng.uniform(-1, 1, (count, self.shape[1]))
        if not np.count_nonzero(is_held := self.steps_left > 0):
            return actions
        self.steps_left -= is_held
        choice = beside(is_held[:, None], actions), beside(self.held, actions), actions
        return library_of(actions).where(*choice)

    def new_episodes(self, copies: np.ndarray) -> None:
        super().new_episodes(copies)
        self.steps_left[copies] = 0

    def state_dict(self) -> dict[str, Any]:
        holds = {"held": self.held, "steps_left": self.steps_left, "has_lasted": self.has_lasted}
        return super().state_dict() | holds

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.held[:], self.steps_left[:] = state["held"], state["steps_left"]
        self.has_lasted = state["has_lasted"]


def make_exploration(
    settings: Noise | OUNoise | None,
    shape: tuple[int, int],
    seed: int,
    time_limit: int | None,
    is_machine: bool = False,
) -> Exploration:
    if settings is None:
        return Sampling(Noise(0, None, None, "gaussian"), shape, seed)
    if settings.name == "ou":
        return OrnsteinUhlenbeck(settings, shape, seed, length=1)
    length = min(time_limit or 1000, 10_000, max(MOST_DRAWN_AHEAD // math.prod(shape), 32))
    if settings.name == "pink":
        return Pink(settings, shape, seed, length)
    if settings.name == "holding":
        return RepeatedActions(settings, shape, seed, length, is_machine)
    return Exploration(settings, shape, seed)


def _as_float32(x: Array) -> Array:
    library = library_of(x)
    return library.asarray(x, dtype=library.float32)
