"""Steps a vector environment, and hides how it starts new episodes.

A vector environment is seeded only as a whole, which happens whenever all its environments need a
reset together. In between, it follows one of Gymnasium's autoreset modes:

    next step   The step after an episode's end only resets that environment, and is no transition.
    same step   An episode's last step gives the next one's observation. The last may be in `info`.
    disabled    The environment waits until it is told to reset.

A wrong guess at the mode would join two episodes in one transition. So a mode that is not declared
is found by trial, and a trial that leaves a doubt is refused.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rltrain.envs.base import LONG_EPISODE, Environments, Outcome, Warn
from rltrain.envs.info import VectorInfos, final_observation
from rltrain.envs.make import attribute
from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import FLOAT32_MAX, as_reward, check_reset, check_step
from rltrain.support.arrays import Array, beside, library_of, on_host, with_rows
from rltrain.support.errors import BadInput, RunFailed, placed
from rltrain.support.signals import blame_simulator

KEPT_ON = ("cuda",)  # Observations and actions on these devices are not copied to the host.
LONGEST_TRIAL = 5_000  # The trial waits this many steps for an episode's end, at each start-up.
DENSE_REWARDS = 0.99  # If a larger share of steps is rewarded, a step without reward is a reset.
RESET_JUMP = 3  # A change of more than this many steps' worth is a reset, not a sensor's noise.

DECLARE = "Set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode."
UNKNOWN = f"rltrain cannot detect how this vector environment starts new episodes. {DECLARE}"
RESETS_ALL = (
    "the vector environment was told to reset some sub-environments, and has reset the others too. "
    "Make reset() respect options['reset_mask'], or let the vector environment reset its "
    "sub-environments automatically."
)


class VectorEnvs(Environments):
    """The environments of one vector environment, whose arrays may be NumPy's or torch's."""

    def __init__(self, simulator: Simulator, warn: Warn) -> None:
        super().__init__(simulator, attribute(simulator.env, "num_envs"), warn)
        self.env = simulator.env
        self.boundary = simulator.boundary
        self.nowhere = np.zeros(self.size, bool)
        self.no_success = [None] * self.size
        self.tensor: Any = None  # An observed tensor shows on which device the actions belong.
        # A time limit that the simulator does not keep itself counts from the last whole reset.
        limit = self.settings.max_episode_steps or simulator.spec.max_episode_steps
        self.imposed_limit = limit if limit != attribute(self.env, "max_episode_steps") else None
        self.mode = self._declared_mode() or self._mode_by_trial()

    def reset(self, indices: np.ndarray, seeds: Iterable[int]) -> Array:
        if len(indices) < self.size:  # The last step has begun these episodes already.
            return self.current[indices]
        seed = next(iter(seeds))
        self.boundary.seed(seed)
        self.age = 0  # The age counts the steps since the last whole reset.
        self.succeeded = np.full(self.size, np.nan)
        self.ended = self.nowhere
        self.is_resetting = self.nowhere  # The next step only resets these environments.
        self.is_skipped = self.nowhere  # These episodes have failed, and run on unused.
        self.is_first_episode = ~self.nowhere
        # The next actions answer these observations, so an ended episode has its successor's.
        self.current: Array = self.boundary.call(self._reset, seed)
        is_bad = ~_are_finite(self.current)
        if is_bad.any():
            self._excuse(is_bad, self.current)
            self.current = _made_finite(self.current)
            self.is_skipped = is_bad
        return self.current

    def step(self, actions: Array) -> Outcome:
        call = self.boundary.call_again if self.age else self.boundary.call
        try:
            return call(self._step, actions)
        except Exception as error:
            self.failures.excuse(error, self.age)
        return Outcome(
            obs=self.current,
            reward=np.zeros(self.size),
            terminated=self.nowhere,
            truncated=self.nowhere,
            done=~self.nowhere,
            valid=self.nowhere,
            success=self.no_success,
            infos=VectorInfos({}, valid=self.nowhere, ended=self.nowhere),
        )

    def raw(self, index: int) -> Any:
        def row(leaf: Any) -> Any:
            return on_host(leaf[index]) if hasattr(leaf, "detach") else leaf[index]

        return _mapped(row, self.raw_finals if self.ended[index] else self.raw_latest)

    @property
    def is_on_gpu(self) -> bool:
        return self.tensor is not None and self.tensor.is_cuda

    def parts(self) -> list[Environments]:
        return [self]

    def wrappers_matter(self) -> bool:
        return self.simulator.wrappers_matter()

    def close(self) -> None:
        self.simulator.close()

    def _reset(self, seed: int) -> Array:
        self.raw_latest, _ = check_reset(self.env.reset(seed=seed))
        self.raw_finals = self.raw_latest
        self.tensor = next((x for x in _leaves(self.raw_latest) if hasattr(x, "detach")), None)
        return self._flat(self.raw_latest)

    def _step(self, actions: Array) -> Outcome:
        reward, terminated, truncated, info = self._send(actions)
        previous = self.current
        self.current = self._flat(self.raw_latest)
        self.age += 1
        ended = terminated | truncated
        self.ended = ended
        is_played = ~(self.is_resetting | self.is_skipped)
        infos = VectorInfos(info, is_played, ended)

        obs = self.current
        is_unseen = self.nowhere
        if ended.any():
            obs, is_unseen = self._end_episodes(previous, info)
        self.is_resetting = ended if self.mode == AutoresetMode.NEXT_STEP else self.nowhere

        # A value that is not finite spoils its own episode, or the one that starts with it.
        is_bad = ~(_are_finite(obs) & (np.abs(reward) <= FLOAT32_MAX))
        starts_bad = is_bad & ~ended if obs is self.current else ~_are_finite(self.current)
        if is_bad.any() or starts_bad.any():
            self._excuse((is_bad | starts_bad) & ~self.is_skipped, obs + self.current, reward)
            obs = _made_finite(obs)
            self.current = _made_finite(self.current)
            reward = np.where(is_bad, 0.0, reward)
            is_played = is_played & ~is_bad
        self.is_skipped = ((self.is_skipped | is_bad) & ~ended) | starts_bad

        terminated = terminated & is_played
        truncated = truncated & is_played
        done = ended | ~is_played
        if ended.any():
            self.failures.episode_ended()
        if self.age == self.imposed_limit:
            # Only an episode that began at the whole reset has run out of time. The others are cut.
            truncated = truncated | (is_played & self.is_first_episode)
            done = ~self.nowhere
        self.is_first_episode = self.is_first_episode & ~done
        return Outcome(
            obs=obs,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            done=done,
            # Without its last observation, only a termination is still a whole transition.
            valid=is_played & (terminated | ~is_unseen),
            success=self._success(infos, done) if info else self.no_success,
            infos=infos,
        )

    def _send(self, actions: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        """Steps the simulator, and returns all that it gives but the observation."""
        if self.tensor is not None:
            actions = beside(actions, self.tensor)
        result = check_step(self.env.step(self.actions.shaped(actions)))
        self.raw_latest, reward, terminated, truncated, info = result
        return (
            self._column(reward, "the reward", np.float64),
            self._column(terminated, "terminated", np.bool_),
            self._column(truncated, "truncated", np.bool_),
            info,
        )

    def _column(self, values: Any, name: str, dtype: type) -> np.ndarray:
        column = on_host(values)
        if column.shape not in ((self.size,), (self.size, 1)) or column.dtype.kind not in "biuf":
            raise BadInput(
                f"{name} has shape {column.shape} and type {column.dtype}. Return one number for "
                f"each of the {self.size} sub-environments."
            )
        return column.astype(dtype).reshape(-1)

    def _flat(self, raw: Any, size: int | None = None) -> Array:
        keeps_tensors = self.tensor is not None and self.tensor.device.type in KEPT_ON
        return self.observations.flatten_batch(raw, size or self.size, keeps_tensors)

    def _end_episodes(self, previous: Array, info: Mapping[str, Any]) -> tuple[Array, np.ndarray]:
        """Returns observations that hold the ended episodes' last, and where those are unknown."""
        obs = self.current
        self.raw_finals = self.raw_latest
        if self.mode == AutoresetMode.NEXT_STEP:
            return obs, self.nowhere
        if self.mode == AutoresetMode.DISABLED:
            self._reset_ended(previous)
            return obs, self.nowhere
        ended = self.ended.nonzero()[0]
        finals = final_observation(info)
        if finals is None:
            if self.mode is None:
                raise BadInput(UNKNOWN)
            return with_rows(obs, ended, previous[ended]), self.ended
        self.raw_finals = finals
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            # Each ended episode has an observation of its own here, and the others have None.
            rows = [self._flat(_with_leading_axis(finals[index]), size=1) for index in ended]
            last = beside(np.concatenate(rows), obs)
        else:
            last = self._flat(finals)[ended]
        return with_rows(obs, ended, last), self.nowhere

    def _reset_ended(self, previous: Array) -> None:
        """Tells the simulator to reset the ended environments, and checks that it spares others."""
        obs = self.current
        ended = self.ended.nonzero()[0]
        others = (~self.ended).nonzero()[0]
        self.raw_finals = copy.deepcopy(self.raw_latest)  # The reset may reuse its arrays.
        options: dict[str, Any] = {"reset_mask": self.ended.copy()}
        if not isinstance(self.env, VectorEnv):  # ManiSkill takes indices in place of a mask.
            options["env_idx"] = ended if self.tensor is None else beside(ended, self.tensor)
        raw, _ = check_reset(self.env.reset(options=options))
        after = self._flat(raw)
        # A sensor's noise may change the others too, but by no more than a step does.
        jump = abs(after[others] - obs[others]).sum(0)
        step = abs(previous[others] - obs[others]).sum(0)
        have_jumped = len(others) > 2 and (jump > RESET_JUMP * step).any()
        if have_jumped and (after != obs)[others].any(1).all():
            raise BadInput(RESETS_ALL)
        self.current = with_rows(obs, ended, after[ended])

    def _excuse(self, is_bad: np.ndarray, obs: Array, reward: np.ndarray | None = None) -> None:
        """Raises for the first environment with a bad value, unless episodes may be skipped."""
        bad = is_bad.nonzero()[0]
        if not len(bad):
            return
        try:
            self.observations.refuse_non_finite(on_host(obs[bad[0]]))
            if reward is not None:
                as_reward(float(reward[bad[0]]))
        except RunFailed as error:
            placed(blame_simulator(error), f"in environment {bad[0]},")
            others_work = not (is_bad | self.is_skipped).all()
            self.failures.excuse(error, LONG_EPISODE if others_work else self.age)
        self.failures.count += len(bad) - 1

    def _success(self, infos: VectorInfos, done: np.ndarray) -> list[Any]:
        flags = infos.success()
        if self.settings.success == "any":
            flags = np.where(self.succeeded == 1, 1.0, flags)
            self.succeeded = np.where(done, np.nan, flags)
        if np.isnan(flags).all():
            return self.no_success
        return [None if math.isnan(flag) else flag == 1 for flag in flags.tolist()]

    def _declared_mode(self) -> AutoresetMode | None:
        metadata = attribute(self.env, "metadata") or {}
        mode = metadata.get("autoreset_mode")
        try:
            return AutoresetMode(mode) if mode else None
        except ValueError:
            raise BadInput(
                f"The vector environment's autoreset mode is {mode!r}. {DECLARE}"
            ) from None

    def _mode_by_trial(self) -> AutoresetMode | None:
        """Acts at random until an episode ends, and tells the mode from the step after that.

        It returns None if no episode ends.
        """
        rng = np.random.default_rng(0)

        def step() -> tuple[np.ndarray, np.ndarray, Any]:
            actions = self.actions.scale(rng.uniform(-1, 1, (self.size, self.actions.size)))
            reward, terminated, truncated, info = self.boundary.call(self._send, actions)
            return reward, terminated | truncated, info

        self.boundary.seed(0)
        self.boundary.call(self._reset, 0)
        rewarded = []  # Each step adds the share of the environments that got a reward.
        for _ in range(self.imposed_limit or LONGEST_TRIAL):
            reward, ended, info = step()
            rewarded.append(np.mean(reward != 0))
            if ended.any():
                break
        else:
            return None
        if final_observation(info) is not None:
            return AutoresetMode.SAME_STEP
        reward, ended_again, _ = step()
        ages = attribute(self.env, "elapsed_steps")  # ManiSkill's episodes go on past their end.
        goes_on = np.shape(ages) == ended.shape and (on_host(ages)[ended] > 1).all()
        if goes_on or (ended_again[ended].all() and len(rewarded) > 1):
            return AutoresetMode.DISABLED
        if reward[ended].any() or ended_again[ended].any():
            return AutoresetMode.SAME_STEP
        if np.mean(rewarded) > DENSE_REWARDS:
            return AutoresetMode.NEXT_STEP
        raise BadInput(UNKNOWN)


def _are_finite(rows: Array) -> np.ndarray:
    return on_host(library_of(rows).isfinite(rows).all(1))


def _made_finite(rows: Array) -> Array:
    return library_of(rows).nan_to_num(rows)


def _leaves(tree: Any) -> Iterable[Any]:
    """Yields the arrays of an observation that may be nested in dicts and tuples."""
    if isinstance(tree, Mapping):
        tree = tuple(tree.values())
    if isinstance(tree, tuple):
        for child in tree:
            yield from _leaves(child)
    else:
        yield tree


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to each array of an observation that may be nested."""
    if isinstance(tree, Mapping):
        return {key: _mapped(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_mapped(function, child) for child in tree)
    return function(tree)


def _with_leading_axis(tree: Any) -> Any:
    return _mapped(lambda leaf: on_host(leaf)[None], tree)
