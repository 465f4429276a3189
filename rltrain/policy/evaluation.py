"""Scores a policy without noise, or a controller, on episodes with fixed seeds."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.actions import refuse_nan
from rltrain.envs.boundary import Result
from rltrain.envs.environment import Environment, Outcome
from rltrain.envs.failures import Failures
from rltrain.envs.observations import Observations
from rltrain.envs.workers import Remote
from rltrain.policy.controller import Controller
from rltrain.policy.policy import Policy
from rltrain.policy.trace import Trace
from rltrain.storage.evaluations import Evaluation
from rltrain.support.errors import BadInput, placed

DEFAULT_CAP, FURTHEST = 5_000, 100_000  # eval.max_steps, and how far an episode may go past it
Value = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Episode(NamedTuple):
    seed: int
    total: float
    length: int
    success: bool | None
    timed_out: bool  # cut short by the environment
    capped: bool  # cut short by eval.max_steps
    bias: float | None
    limited: int = 0  # a controller's actions that lay outside the bounds


class Evaluator:
    def __init__(
        self,
        env: Environment,
        max_steps: int,
        warn: Callable[[str], None],
        value: Value | None = None,
        gamma: float = 1.0,
        double: Remote | None = None,
        repeats: int = 1,
    ) -> None:
        """With a `value` function, each episode also measures its bias.

        A `double` in another process is played in place of `env`. `repeats` is the number of
        `env`'s steps that one of `max_steps` stands for.
        """
        self.env, self.value, self.gamma = double or env, value, gamma
        self.cap, self.furthest = env.time_limit or max_steps * repeats, FURTHEST * repeats
        # The default cap is for plants that never end. The first episode to reach it shows which.
        self.may_end_later = not env.time_limit and max_steps == DEFAULT_CAP
        self.failures = Failures(env.settings.on_error, warn)

    def episodes(self, player: Policy | Controller, first_seed: int) -> Iterator[Episode]:
        return self.each(partial(self.episode, player), count(first_seed))

    def each(self, play: Callable[[int], Result], seeds: Iterable[int]) -> Iterator[Result]:
        """What `play` gives for each seed, less those that fail and may be skipped."""
        for seed in seeds:
            try:
                result = play(seed)
            except Exception as error:
                placed(error, f"in the evaluation episode with seed {seed},")
                self.failures.excuse(error, 0)
            else:
                self.failures.episode_ended()
                yield result

    def episode(
        self,
        player: Policy | Controller,
        seed: int,
        watch: Callable[[], None] | None = None,
        trace: Trace | None = None,
    ) -> Episode:
        env: Any = self.env
        obs = env.reset(seed)
        if isinstance(player, Controller):
            player.begin(env)
        visited: list[tuple[np.ndarray, np.ndarray]] = []  # inputs and actions, for the bias
        rewards: list[float] = []

        def play_until(length: int, obs: np.ndarray) -> Outcome:
            while True:
                if watch:
                    watch()
                if isinstance(player, Controller):
                    outcome = env.step_in_units(in_units := player.choose(env))
                else:
                    refuse_nan(action := player.act(obs))
                    outcome, in_units = env.step(action), player.actions.scale(action)
                    if self.value:
                        visited.append((obs, action))
                if trace:
                    trace.add(obs, in_units, outcome.reward, outcome.info)
                obs = outcome.obs
                rewards.append(outcome.reward)
                if outcome.terminated or outcome.truncated or len(rewards) == length:
                    return outcome

        last = play_until(self.cap, obs)
        if self.may_end_later and not (last.terminated or last.truncated or watch):
            later = play_until(self.furthest, last.obs)
            self.may_end_later = False
            if later.truncated:
                last, self.cap = later, self.furthest
            del rewards[self.cap :], visited[self.cap :]
            if trace:
                trace.cut(self.cap)
        bias = None
        if self.value and isinstance(player, Policy):
            inputs, actions = zip(*visited, (last.obs, player.act(last.obs)), strict=True)
            q = self.value(np.stack(inputs), np.stack(actions))
            bias = q_bias(q, rewards, last.terminated, self.gamma)
        timed_out = last.truncated and not last.terminated
        capped = not (last.terminated or last.truncated)
        limited = player.limited if isinstance(player, Controller) else 0
        return Episode(
            seed, sum(rewards), len(rewards), last.success, timed_out, capped, bias, limited
        )


def refuse_other_spaces(env: Environment, policy: Policy) -> None:
    """A policy that has learnt from a log knows its observations only as a row of numbers."""
    ours, theirs = policy.spaces(), env.spaces()
    if ours[0] == Observations.flat((env.observations.size,)).describe():
        theirs[0] = ours[0]
    if env.actions.has_bounds_of(policy.actions):
        theirs[1] = ours[1]
    for mine, other in zip(ours, theirs, strict=True):
        if mine != other:
            raise BadInput(
                f"The policy was trained for {mine}, but this environment has {other}. "
                "Use overrides that keep the spaces as they were."
            )


def for_a_baseline(env: Environment, shares: bool = True) -> AbstractContextManager[Environment]:
    """The same task as a controller meets it: with the plant's own observation, at every step."""
    if shares and not env.settings.pixels and env.settings.action_repeat == 1:
        return nullcontext(env)
    return Environment(replace(env.settings, pixels=None, action_repeat=1), spec=env.spec)


def q_bias(q: np.ndarray, rewards: Sequence[float], terminated: bool, gamma: float) -> float:
    """The mean of Q minus the discounted return. `q` has an extra entry for the last state.

    What would have followed a time limit is unknown. Q stands in for it, and only the first half
    of the episode, where that guess counts least, is used.
    """
    returns = [0.0 if terminated else float(q[-1])]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    used = len(rewards) if terminated else (len(rewards) + 1) // 2
    return float(np.mean(q[:used] - np.array(returns[::-1][:used])))


def summarize(step: int, episodes: Sequence[Episode]) -> Evaluation:
    totals, lengths, successes = zip(
        *((e.total, e.length, e.success) for e in episodes), strict=True
    )
    reported = any(s is not None for s in successes)
    rate = sum(bool(s) for s in successes) / len(episodes) if reported else None
    return Evaluation(
        step, float(np.mean(totals)), float(np.std(totals)), float(np.mean(lengths)), rate
    )


def notices(episodes: Sequence[Episode], wanted_limit: int | None) -> Iterator[tuple[str, str]]:
    """A kind of warning and its message, where the episodes' length is not what was meant."""
    if capped := [episode.length for episode in episodes if episode.capped]:
        yield "cap", (
            f"The environment has no time limit, so evaluation episodes are cut at {capped[0]:,} "
            "steps. Change that with eval.max_steps, or set env.max_episode_steps."
        )  # fmt: skip
    if notice := inner_limit((e.length for e in episodes if e.timed_out), wanted_limit):
        yield "inner limit", notice


def beyond_bounds(name: str, episodes: Sequence[Episode]) -> str | None:
    if not (limited := sum(episode.limited for episode in episodes)):
        return None
    steps = sum(episode.length for episode in episodes)
    return f"{limited:,} of {name}'s {steps:,} actions lay outside the bounds, and were clipped."


def inner_limit(timed_out_lengths: Iterable[int], wanted_limit: int | None) -> str | None:
    lengths = Counter(timed_out_lengths)
    if wanted_limit and len(lengths) == 1 and lengths.total() > 1 and min(lengths) < wanted_limit:
        return (
            f"Episodes end after {min(lengths):,} steps, although env.max_episode_steps is "
            f"{wanted_limit:,}: a limit inside the environment wins. Raise that one, perhaps in "
            "env.kwargs."
        )
    return None
