"""Exploration noise, for actions that are scaled to [-1, 1].

Warm-up draws uniform actions. After that, with x a process that is drawn for each environment,

    action = clip(actor(obs) + sigma x, -1, 1)

    gaussian  x is white noise of unit variance, as in TD3 (Fujimoto et al., 2018).
    ou        x <- x - theta x dt + sqrt(dt) N(0, 1), as in DDPG (Lillicrap et al., 2016).
    pink      x has unit variance, and its power falls as 1/f (Eberhard et al., 2023).
    holding   x is pink, and now and then a random action is repeated for a while.

A system with inertia averages white noise out, so correlated noise takes it further. An actor such
as SAC's gives a distribution instead, and explores with action = tanh(mean + std N(0, 1)).

On a real machine, `Limits` then restrains the action, whatever the algorithm and the noise.
"""

import math
from typing import Any

import numpy as np

from rltrain.config.schema import Noise, OUNoise
from rltrain.policy.actions import NEAR
from rltrain.support.arrays import Array, beside, library_of, limited, on_host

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

FIRST_MOVE = 0.05  # A machine's action changes by this much in a step at first: 2.5% of its range.
# A machine's limits widen over half of the steps after warm-up, and over this many at most. A
# longer time would be gentler, but the policy cannot be evaluated until it has passed.
LONGEST_WIDENING = 10_000


def make_exploration(
    settings: Noise | OUNoise | None,
    shape: tuple[int, int],
    seed: int,
    time_limit: int | None,
    is_gentle: bool = False,
) -> "Exploration":
    """`shape` is the number of environments, and the size of an action.

    Exploration that `is_gentle` never takes control away from the policy.
    """
    if settings is None:
        return Sampling(Noise(0, None, None, "gaussian"), shape, seed)
    if settings.name == "ou":
        return OrnsteinUhlenbeck(settings, shape, seed, length=1)
    affordable = max(MOST_DRAWN_AHEAD // math.prod(shape), SHORTEST_SEQUENCE)
    length = min(time_limit or USUAL_LENGTH, LONGEST_SEQUENCE, affordable)
    if settings.name == "holding" and not is_gentle:
        return RepeatedActions(settings, shape, seed, length)
    if settings.name in ("pink", "holding"):
        return Pink(settings, shape, seed, length)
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
    """

    def __init__(self, settings: Noise, shape: tuple[int, int], seed: int, length: int) -> None:
        super().__init__(settings, shape, seed, length)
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
        if not self.has_lasted:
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
        if "held" in state:  # Gentle exploration saves no repeats.
            self.repeated[:] = state["held"]
            self.steps_left[:] = state["steps_left"]
            self.has_lasted = state["has_lasted"]


class Limits:
    """Keeps a real machine from wild moves. Replay stores the actions that the machine gets.

    Noise never takes an action further from the actor's than NEAR, or sigma if that is larger.
    A new actor knows nothing yet, so at first there are two more limits:

        |action - rest|            <= g NEAR
        |action - previous action| <= g FIRST_MOVE

    g is 1 in warm-up, and then grows geometrically until neither limit is left. So the machine gets
    a large action only after the critic has seen what slightly smaller ones do.
    """

    def __init__(self, rest: np.ndarray, warmup_steps: int, steps: int, is_trained: bool) -> None:
        self.rest = rest
        self.previous = rest
        self.warmup_steps = warmup_steps
        self.widening = min(math.ceil((steps - warmup_steps) / 2), LONGEST_WIDENING)
        self.free_from = 0 if is_trained else warmup_steps + self.widening

    def apply(self, actions: Array, noise_free: Array | None, sigma: float, step: int) -> Array:
        """`noise_free` is None for the uniform actions of warm-up."""
        wanted = on_host(actions)
        if noise_free is None:
            low, high = self._around_rest(NEAR)
            wanted = low + (high - low) * (wanted + 1) / 2
        else:
            most = max(NEAR, sigma)
            wanted = wanted.clip(on_host(noise_free) - most, on_host(noise_free) + most)
        if step < self.free_from:
            share = max(step - self.warmup_steps, 0) / max(self.widening, 1)
            growth = (2 / FIRST_MOVE) ** share
            move = growth * FIRST_MOVE
            wanted = wanted.clip(*self._around_rest(growth * NEAR))
            wanted = wanted.clip(self.previous - move, self.previous + move)
            self.previous = wanted
        return beside(wanted.astype(np.float32), actions)

    def _around_rest(self, distance: float) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(self.rest - distance, -1), np.minimum(self.rest + distance, 1)
