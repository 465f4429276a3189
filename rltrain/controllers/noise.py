"""Exploration noise for a batch of copies, in units of the action range scaled to [-1, 1]."""

import math
from typing import Any

import numpy as np

from rltrain.config.schema import Noise, OUNoise
from rltrain.support.arrays import Array, beside, library_of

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
        if isinstance(outputs, np.ndarray):  # NumPy's clip takes several times as long
            return np.minimum(np.maximum(outputs + noise, LOWEST), HIGHEST).astype(np.float32)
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


class Uneven(Pink):
    """Each action has a strength of its own in each episode: from 0 to 2, and mostly low.

    Some rewards are found only by wild pushes, and others only while some actions are calm.
    """

    is_warming_up = False

    def random(self) -> np.ndarray:
        """Warm-up has long pushes too, at full strength. White noise would average out."""
        self.is_warming_up = True
        actions, self.is_warming_up = np.tanh(self.draw()).astype(np.float32), False
        return actions

    def sequences(self, count: int) -> np.ndarray:
        pink = super().sequences(count)
        return (
            pink
            if self.is_warming_up
            else pink * 2 * self.rng.random((count, 1, self.shape[1])) ** 3
        )


def make_exploration(
    settings: Noise | OUNoise | None, shape: tuple[int, int], seed: int, time_limit: int | None
) -> Exploration:
    if settings is None:
        return Sampling(Noise(0, None, None, "gaussian"), shape, seed)
    if settings.name == "ou":
        return OrnsteinUhlenbeck(settings, shape, seed, length=1)
    if settings.name in ("pink", "uneven"):
        affordable = max(MOST_DRAWN_AHEAD // math.prod(shape), 32)
        kind = Pink if settings.name == "pink" else Uneven
        return kind(settings, shape, seed, length=min(time_limit or 1000, 10_000, affordable))
    return Exploration(settings, shape, seed)


def _as_float32(x: Array) -> Array:
    library = library_of(x)
    return library.asarray(x, dtype=library.float32)
