"""Exploration noise, for actions that are scaled to [-1, 1].

Warm-up draws uniform actions. After that, with x a process that is drawn for each environment,

    action = clip(actor(obs) + sigma x, -1, 1)

    gaussian  x is white noise of unit variance, as in TD3 (Fujimoto et al., 2018).
    ou        x <- x - theta x dt + sqrt(dt) N(0, 1), as in DDPG (Lillicrap et al., 2016).
    pink      x has unit variance, and its power falls as 1/f (Eberhard et al., 2023).
    holding   x is pink, and now and then a random action is repeated for a while.

A system with inertia averages white noise out, so correlated noise takes it further. An actor such
as SAC's gives a distribution instead, and explores with action = tanh(mean + std N(0, 1)).
"""

import math
from typing import Any

import numpy as np

from rltrain.config.schema import Noise, OUNoise
from rltrain.support.arrays import Array, beside, library_of, limited

# The bounds are arrays, since NumPy would convert plain numbers at every step.
LOWEST = np.array(-1.0)
HIGHEST = np.array(1.0)

# Pink noise is drawn in sequences as long as an episode, within these limits.
USUAL_LENGTH = 1_000  # This stands in where there is no time limit.
LONGEST_SEQUENCE = 10_000
SHORTEST_SEQUENCE = 32  # The next limit cuts no sequence below this, so that it stays correlated.
MOST_DRAWN_AHEAD = 2**22  # All environments together hold this many numbers, which is 32 MiB.

SHORTEST_REPEAT = 0.01  # A random action is repeated for at least this share of an episode.
LONGEST_REPEAT = 0.1
REPEATS_PER_EPISODE = 20  # Repeats start at this rate in warm-up, and at sigma times it later.


def make_exploration(
    settings: Noise | OUNoise | None,
    shape: tuple[int, int],
    seed: int,
    time_limit: int | None,
    is_hardware: bool = False,
) -> "Exploration":
    """`shape` is the number of environments, and the size of an action."""
    if settings is None:
        return Sampling(Noise(0, None, None, "gaussian"), shape, seed)
    if settings.name == "ou":
        return OrnsteinUhlenbeck(settings, shape, seed, length=1)
    affordable = max(MOST_DRAWN_AHEAD // math.prod(shape), SHORTEST_SEQUENCE)
    length = min(time_limit or USUAL_LENGTH, LONGEST_SEQUENCE, affordable)
    if settings.name == "pink":
        return Pink(settings, shape, seed, length)
    if settings.name == "holding":
        return RepeatedActions(settings, shape, seed, length, is_hardware)
    return Exploration(settings, shape, seed)


class Exploration:
    """Uniform actions for warm-up, then white Gaussian noise. Subclasses colour the noise."""

    def __init__(
        self, settings: Noise | OUNoise, shape: tuple[int, int], seed: int, length: int = 0
    ) -> None:
        self.settings = settings
        self.shape = shape
        self.num_envs, self.action_size = shape
        self.rng = np.random.default_rng(seed)
        # Each environment's process carries `length` values from step to step.
        self.memory = np.zeros((self.num_envs, length, self.action_size))
        self.unused = np.zeros(self.num_envs, int)  # This many of the values are still to come.

    def random(self) -> np.ndarray:
        """Returns the actions of a warm-up step."""
        return self.rng.uniform(-1, 1, self.shape).astype(np.float32)

    def perturb(self, outputs: Array, steps_after_warmup: int) -> Array:
        """Returns the exploring actions for the actor's outputs."""
        noise = self.sigma(steps_after_warmup) * self.draw()
        if isinstance(outputs, np.ndarray):
            return limited(outputs + noise, LOWEST, HIGHEST).astype(np.float32)
        return (outputs + beside(noise, outputs)).clip(-1, 1).float()

    def noise_free(self, outputs: Array) -> Array:
        """Returns the actions that the actor's outputs would give without exploration."""
        return outputs

    def sigma(self, steps_after_warmup: int) -> float:
        """Returns the noise's scale, which may move linearly to `final_sigma`."""
        settings = self.settings
        if settings.final_sigma is None or settings.decay_steps is None:
            return settings.sigma
        share = min(1, steps_after_warmup / settings.decay_steps)
        return settings.sigma + (settings.final_sigma - settings.sigma) * share

    def draw(self) -> np.ndarray:
        """Returns the next x."""
        return self.rng.standard_normal(self.shape)

    def new_episodes(self, indices: np.ndarray) -> None:
        """Restarts the processes of these environments."""
        self.memory[indices] = 0
        self.unused[indices] = 0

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
    """Draws from an actor whose outputs are a Gaussian's means and then its standard deviations."""

    def perturb(self, outputs: Array, steps_after_warmup: int) -> Array:
        library = library_of(outputs)
        mean = outputs[:, : self.action_size]
        std = outputs[:, self.action_size :]
        actions = library.tanh(mean + std * beside(self.draw(), outputs))
        return library.asarray(actions, dtype=library.float32)

    def noise_free(self, outputs: Array) -> Array:
        return library_of(outputs).tanh(outputs[:, : self.action_size])


class OrnsteinUhlenbeck(Exploration):
    """A random walk that is drawn back to 0, where it starts in each episode."""

    settings: OUNoise

    def draw(self) -> np.ndarray:
        dt = self.settings.dt
        x = self.memory[:, 0]
        x = x - self.settings.theta * x * dt + math.sqrt(dt) * super().draw()
        self.memory[:, 0] = x
        return x


class Pink(Exploration):
    """White noise whose Fourier coefficients are weighted by 1/sqrt(f), a sequence at a time."""

    def __init__(
        self, settings: Noise | OUNoise, shape: tuple[int, int], seed: int, length: int
    ) -> None:
        super().__init__(settings, shape, seed, length)
        self.length = length
        self.all_envs = np.arange(self.num_envs)
        # The constant term gets the power of the lowest frequency.
        frequencies = np.maximum(np.abs(np.fft.fftfreq(length)), 1 / length)
        gain = np.sqrt(1 / frequencies / np.mean(1 / frequencies))
        self.gain = gain[: length // 2 + 1, None]

    def draw(self) -> np.ndarray:
        used_up = (self.unused == 0).nonzero()[0]
        if len(used_up):
            self.memory[used_up] = self._sequences(len(used_up))
            self.unused[used_up] = self.length
        x = self.memory[self.all_envs, -self.unused]
        self.unused -= 1
        return x

    def _sequences(self, count: int) -> np.ndarray:
        white = self.rng.standard_normal((count, self.length, self.action_size))
        return np.fft.irfft(np.fft.rfft(white, axis=1) * self.gain, self.length, axis=1)


class RepeatedActions(Pink):
    """Pink noise, and now and then a random action that is repeated for a while.

    A policy steers against noise, so one that has settled for too little, such as hovering in
    place of landing, stays as it is. It cannot steer against a repeated action. Repeats begin once
    an episode has lasted its full time, or a robot that falls over would never learn to stay up.
    Real hardware gets none, since nothing would control it meanwhile.
    """

    def __init__(
        self, settings: Noise, shape: tuple[int, int], seed: int, length: int, is_hardware: bool
    ) -> None:
        super().__init__(settings, shape, seed, length)
        self.is_hardware = is_hardware
        self.has_lasted = False
        self.repeated = np.zeros(shape, np.float32)
        self.steps_left = np.zeros(self.num_envs, int)

    def random(self) -> np.ndarray:
        self.draw()  # Drawing counts the episode's steps.
        return self._with_repeats(super().random(), sigma=1.0)

    def perturb(self, outputs: Array, steps_after_warmup: int) -> Array:
        actions = super().perturb(outputs, steps_after_warmup)
        return self._with_repeats(actions, self.sigma(steps_after_warmup))

    def _with_repeats(self, actions: Array, sigma: float) -> Array:
        if self.is_hardware or not self.has_lasted:
            self.has_lasted = not self.unused.all()
            return actions
        chance = REPEATS_PER_EPISODE * sigma / self.length
        starts = (self.steps_left == 0) & (self.rng.random(self.num_envs) < chance)
        count = np.count_nonzero(starts)
        if count:
            shortest, longest = np.log([SHORTEST_REPEAT, LONGEST_REPEAT])
            shares = np.exp(self.rng.uniform(shortest, longest, count))
            self.steps_left[starts] = np.ceil(shares * self.length)
            self.repeated[starts] = self.rng.uniform(-1, 1, (count, self.action_size))
        is_repeating = self.steps_left > 0
        if not np.count_nonzero(is_repeating):
            return actions
        self.steps_left -= is_repeating
        mask = beside(is_repeating[:, None], actions)
        return library_of(actions).where(mask, beside(self.repeated, actions), actions)

    def new_episodes(self, indices: np.ndarray) -> None:
        super().new_episodes(indices)
        self.steps_left[indices] = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "held": self.repeated,
            "steps_left": self.steps_left,
            "has_lasted": self.has_lasted,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.repeated[:] = state["held"]
        self.steps_left[:] = state["steps_left"]
        self.has_lasted = state["has_lasted"]
