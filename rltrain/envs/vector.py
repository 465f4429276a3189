"""A plant that is one batched simulator.

However it starts new episodes (see autoreset.py), none of that shows outside. It is seeded only as
a whole, which happens whenever all its copies need a reset together.

Finds out how a batch starts new episodes. A wrong guess would join two of them in one row.

next step   the step after an episode's end only resets that copy, so it is no transition
same step   the observation is the new episode's, and the last one may be in `info`
disabled    it waits to be told
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rltrain.envs import make
from rltrain.envs.base import LONG_EPISODE, Environments, Failures, Outcome
from rltrain.envs.info import BatchInfos
from rltrain.envs.make import attribute
from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import FINAL_KEYS, FLOAT32_MAX, as_reward, check_reset, check_step
from rltrain.support.arrays import Array, beside, library_of, on_host, with_rows
from rltrain.support.errors import BadInput, RunFailed, placed
from rltrain.support.signals import blame_simulator

LONGEST_TRIAL = 5_000  # steps
DECLARE = "Set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode."
UNKNOWN = f"Trying this batch does not show how it starts new episodes. {DECLARE}"
# Makes a random step, and returns the rewards, where episodes have ended, and the info.
Step = Callable[[], tuple[np.ndarray, np.ndarray, Mapping[str, Any]]]


def declared(env: Any) -> AutoresetMode | None:
    mode = (attribute(env, "metadata") or {}).get("autoreset_mode")
    try:
        return mode and AutoresetMode(mode)
    except ValueError:
        raise BadInput(f"The batch's autoreset mode is {mode!r}. {DECLARE}") from None


def gives_last_observations(info: Mapping[str, Any]) -> bool:
    return any(info.get(key) is not None for key in FINAL_KEYS)


def by_trial(env: Any, step: Step, most_steps: int) -> AutoresetMode | None:
    """From the step after the first end of an episode, or None if there is none."""
    paid = []
    for _ in range(most_steps):
        reward, ended, info = step()
        paid.append(np.mean(reward != 0))
        if ended.any():
            break
    else:
        return None
    if gives_last_observations(info):
        return AutoresetMode.SAME_STEP
    reward, ended_again, _ = step()
    ages = attribute(env, "elapsed_steps")  # ManiSkill's, whose episodes may go on after their end
    goes_on = np.shape(ages) == ended.shape and (on_host(ages)[ended] > 1).all()
    if goes_on or (ended_again[ended].all() and len(paid) > 1):
        return AutoresetMode.DISABLED
    if reward[ended].any() or ended_again[ended].any():
        return AutoresetMode.SAME_STEP
    if np.mean(paid) > 0.99:  # so a step without a reward is no ordinary one
        return AutoresetMode.NEXT_STEP
    raise BadInput(UNKNOWN)


KEPT_ON = ("cuda",)  # the devices from which observations and actions are not copied to the host
RESETS_ALL = (
    "the batch was told to reset some copies, and has reset the others too. Make reset() heed "
    "options['reset_mask'], or let it reset its copies itself."
)


class VectorEnvs(Environments):
    def __init__(self, simulator: Simulator, failures: Failures) -> None:
        self.env, self.boundary = simulator.env, simulator.boundary
        super().__init__(simulator, make.attribute(self.env, "num_envs"), failures)
        self.nowhere, self.no_success = np.zeros(self.size, bool), [None] * self.size
        self.tensor: Any = None  # one of its observations, if it speaks torch
        # A limit that it does not keep itself counts from the last reset of the whole batch.
        limit = self.settings.max_episode_steps or simulator.spec.max_episode_steps
        self.imposed = limit if limit != make.attribute(self.env, "max_episode_steps") else None
        self.mode = declared(self.env) or self._try_mode()

    def _try_mode(self) -> AutoresetMode | None:
        rng, shape = np.random.default_rng(0), (self.size, self.actions.size)

        def step() -> tuple[np.ndarray, np.ndarray, Any]:
            actions = self.actions.scale(rng.uniform(-1, 1, shape))
            reward, terminated, truncated, info = self.boundary.call(self._send, actions)
            return reward, terminated | truncated, info

        self.boundary.seed(0)
        self.boundary.call(self._reset, 0)
        return by_trial(self.env, step, self.imposed or LONGEST_TRIAL)

    def reset(self, copies: np.ndarray, seeds: Iterable[int]) -> Array:
        if len(copies) < self.size:
            return self.firsts[copies]
        self.boundary.seed(seed := next(iter(seeds)))
        self.age, self.succeeded = 0, np.full(self.size, np.nan)
        self.is_resetting = self.is_spoilt = self.ended = self.nowhere
        self.is_first_episode = ~self.nowhere
        self.firsts: Array = self.boundary.call(self._reset, seed)  # for a copy that is reset next
        if (is_bad := ~_are_finite(self.firsts)).any():
            self._skip(is_bad, self.firsts)
            self.firsts, self.is_spoilt = library_of(self.firsts).nan_to_num(self.firsts), is_bad
        return self.firsts

    def _reset(self, seed: int) -> Array:
        self.latest = self.finals = check_reset(self.env.reset(seed=seed))[0]
        self.tensor = next((x for x in _leaves(self.latest) if hasattr(x, "detach")), None)
        return self._flat(self.latest)

    def _flat(self, raw: Any, size: int | None = None) -> Array:
        keeps_tensors = self.tensor is not None and self.tensor.device.type in KEPT_ON
        return self.observations.flatten_batch(raw, size or self.size, keeps_tensors)

    def step(self, actions: Array) -> Outcome:
        call = self.boundary.call_again if self.age else self.boundary.call
        try:
            return call(self._step, actions)
        except Exception as error:
            self.failures.excuse(error, self.age)
        nowhere, infos = self.nowhere, BatchInfos({}, self.nowhere, self.nowhere)
        flags = nowhere, nowhere, ~nowhere, nowhere
        return Outcome(self.firsts, np.zeros(self.size), *flags, self.no_success, infos)

    def _send(self, actions: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        given = self.actions.shaped(
            actions if self.tensor is None else beside(actions, self.tensor)
        )
        self.latest, reward, terminated, truncated, info = check_step(self.env.step(given))
        return (
            self._column(reward, "the reward", np.float64),
            self._column(terminated, "terminated", np.bool_),
            self._column(truncated, "truncated", np.bool_),
            info,
        )

    def _step(self, actions: Array) -> Outcome:
        reward, terminated, truncated, info = self._send(actions)
        before, self.firsts, self.age = self.firsts, self._flat(self.latest), self.age + 1
        self.ended = ended = terminated | truncated
        is_played = ~(self.is_resetting | self.is_spoilt)
        infos = BatchInfos(info, is_played, ended)
        obs, is_unseen = (
            self._end_episodes(before, info) if ended.any() else (self.firsts, self.nowhere)
        )
        self.is_resetting = ended if self.mode == AutoresetMode.NEXT_STEP else self.nowhere

        is_bad = ~(_are_finite(obs) & (np.abs(reward) <= FLOAT32_MAX))
        starts_bad = ~_are_finite(self.firsts) if obs is not self.firsts else is_bad & ~ended
        if is_bad.any() or starts_bad.any():
            self._skip((is_bad | starts_bad) & ~self.is_spoilt, obs + self.firsts, reward)
            obs, self.firsts = map(library_of(obs).nan_to_num, (obs, self.firsts))
            is_played, reward = is_played & ~is_bad, np.where(is_bad, 0.0, reward)
        self.is_spoilt = ((self.is_spoilt | is_bad) & ~ended) | starts_bad

        terminated, truncated = terminated & is_played, truncated & is_played
        done = ended | ~is_played
        if ended.any():
            self.failures.episode_ended()
        if self.age == self.imposed:
            # Only an episode that began with the batch has run out of time. The others are cut.
            truncated, done = truncated | (is_played & self.is_first_episode), ~self.nowhere
        self.is_first_episode = self.is_first_episode & ~done
        # Without its last observation, only a termination is still a whole transition.
        valid = is_played & (terminated | ~is_unseen)
        success = self._success(infos, done) if info else self.no_success
        return Outcome(obs, reward, terminated, truncated, done, valid, success, infos)

    def _column(self, values: Any, name: str, kind: type) -> np.ndarray:
        column = on_host(values)
        if column.shape not in ((self.size,), (self.size, 1)) or column.dtype.kind not in "biuf":
            raise BadInput(
                f"{name} has shape {column.shape} and type {column.dtype}. Return one number for "
                f"each of the {self.size} copies."
            )
        return column.astype(kind).reshape(-1)

    def _end_episodes(self, before: Array, info: Mapping[str, Any]) -> tuple[Array, np.ndarray]:
        """Returns the observations with the episodes' last, and where those are not known."""
        obs, copies, self.finals = self.firsts, self.ended.nonzero()[0], self.latest
        if self.mode == AutoresetMode.NEXT_STEP:
            return obs, self.nowhere
        if self.mode == AutoresetMode.DISABLED:
            self._reset_ended(before)
            return obs, self.nowhere
        if self.mode is None and not gives_last_observations(info):
            raise BadInput(UNKNOWN)
        finals = next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)
        if finals is None:
            return with_rows(obs, copies, before[copies]), self.ended
        self.finals = finals
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            rows = [self._flat(_as_batch_of_one(finals[i]), 1) for i in copies]  # others are None
            return with_rows(obs, copies, beside(np.concatenate(rows), obs)), self.nowhere
        return with_rows(obs, copies, self._flat(finals)[copies]), self.nowhere

    def _reset_ended(self, before: Array) -> None:
        obs, copies, others = self.firsts, self.ended.nonzero()[0], (~self.ended).nonzero()[0]
        self.finals = copy.deepcopy(self.latest)  # the reset may reuse its arrays
        options: dict[str, Any] = {"reset_mask": self.ended.copy()}
        if not isinstance(self.env, VectorEnv):  # ManiSkill's name for it
            options["env_idx"] = copies if self.tensor is None else beside(copies, self.tensor)
        firsts = self._flat(check_reset(self.env.reset(options=options))[0])
        # A sensor's noise may change the others too, but by no more than a step does.
        jump, step = (abs(x[others] - obs[others]).sum(0) for x in (firsts, before))
        if len(others) > 2 and (jump > 3 * step).any() and (firsts != obs)[others].any(1).all():
            raise BadInput(RESETS_ALL)
        self.firsts = with_rows(obs, copies, firsts[copies])

    def _skip(self, is_bad: np.ndarray, obs: Array, reward: np.ndarray | None = None) -> None:
        """Raises for the first of these copies, unless their episodes may be skipped."""
        if not len(copies := is_bad.nonzero()[0]):
            return
        try:
            self.observations.refuse_non_finite(on_host(obs[copies[0]]))
            as_reward(0.0 if reward is None else float(reward[copies[0]]))
        except RunFailed as error:
            placed(blame_simulator(error), f"in environment {copies[0]},")
            others_work = not (is_bad | self.is_spoilt).all()
            self.failures.excuse(error, LONG_EPISODE if others_work else self.age)
        self.failures.count += len(copies) - 1

    def _success(self, infos: BatchInfos, done: np.ndarray) -> list[Any]:
        flags = infos.success()
        if self.settings.success == "any":
            flags = np.where(self.succeeded == 1, 1.0, flags)
            self.succeeded = np.where(done, np.nan, flags)
        if np.isnan(flags).all():
            return self.no_success
        return [None if math.isnan(flag) else flag == 1 for flag in flags.tolist()]

    def raw(self, copy: int) -> Any:
        return _row(self.finals if self.ended[copy] else self.latest, copy)

    def parts(self) -> list[Environments]:
        return [self]

    def wrappers_matter(self) -> bool:
        return self.simulator.wrappers_matter()

    def close(self) -> None:
        self.simulator.close()


def _are_finite(rows: Array) -> np.ndarray:
    return on_host(library_of(rows).isfinite(rows).all(1))


def _leaves(tree: Any) -> Iterable[Any]:
    if isinstance(tree, Mapping | tuple):
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(child)
    else:
        yield tree


def _mapped(function: Any, tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _mapped(function, child) for key, child in tree.items()}
    return (
        tuple(_mapped(function, child) for child in tree)
        if isinstance(tree, tuple)
        else function(tree)
    )


def _row(tree: Any, copy: int) -> Any:
    return _mapped(lambda x: on_host(x[copy]) if hasattr(x, "detach") else x[copy], tree)


def _as_batch_of_one(tree: Any) -> Any:
    return _mapped(lambda x: on_host(x)[None], tree)
