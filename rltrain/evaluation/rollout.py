"""What happened at each step of an episode, in the plant's units, and the figures that follow.

What is kept of a scored episode, and what a set of them shows.

Plays a controller on a plant. Every evaluation, recording and video comes from here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.base import Environments, Outcome
from rltrain.envs.info import numbers
from rltrain.policy.actions import SATURATED, Actions
from rltrain.policy.base import Controller, Readings
from rltrain.runs.evaluations import Evaluation
from rltrain.support.arrays import on_host
from rltrain.support.errors import placed

DEFAULT_CAP, FURTHEST = 5_000, 100_000  # eval.max_steps, and how far an episode may go past it


class Episode(NamedTuple):
    """It has a row for each step, and one more observation."""

    seed: int
    observations: np.ndarray
    actions: np.ndarray  # as the plant got them
    rewards: np.ndarray
    infos: list[dict[str, Any]]
    terminated: bool
    truncated: bool  # by the plant. If it is neither, the limit has cut it short
    is_end_seen: bool  # false if the plant reset itself without giving its last observation
    success: bool | None
    clipped: int  # the controller's actions that lay outside the bounds


class Limit:
    """Where an episode is cut short."""

    def __init__(
        self, plant: Environments, max_steps: int, repeats: int = 1, is_firm: bool = False
    ) -> None:
        """`repeats` is the number of the plant's steps that one of `max_steps` stands for."""
        self.steps = plant.time_limit or max_steps * repeats
        # The default cap is for plants that never end. The first episode to reach it shows which.
        may_end_later = not (is_firm or plant.time_limit) and max_steps == DEFAULT_CAP
        self.furthest = FURTHEST * repeats if may_end_later else self.steps

    def settle(self, has_ended: bool) -> None:
        """After an episode that has gone past `steps`."""
        self.steps = self.furthest = self.furthest if has_ended else self.steps


class _Step(NamedTuple):
    wanted: np.ndarray
    actions: np.ndarray
    outcome: Outcome
    infos: list[dict[str, Any]]


def rollout(
    plant: Environments,
    controller: Controller,
    seeds: Iterable[int],
    limit: Limit,
    watch: Callable[[Readings], None] = lambda _: None,
    disturb: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[Episode | None]:
    """For each seed, an episode in every copy; the i-th counts as that of the seed plus i.

    A copy plays only that one episode, so short ones are not favoured. None stands for one that
    failed and may be skipped. `watch` sees every observation, and `disturb` changes the actions.
    """
    for seed in seeds:
        try:
            first, steps, lengths = _play(plant, controller, seed, limit.furthest, watch, disturb)
        except Exception as error:
            placed(error, f"in the evaluation episode with seed {seed},")
            raise
        if late := [i for i, length in enumerate(lengths) if length > limit.steps]:
            limit.settle(any(steps[lengths[i] - 1].outcome.truncated[i] for i in late))
        yield from _episodes(plant, seed, first, steps, np.minimum(lengths, limit.steps))


def _play(
    plant: Environments,
    controller: Controller,
    seed: int,
    most_steps: int,
    watch: Callable[[Readings], None],
    disturb: Callable[[np.ndarray], np.ndarray] | None,
) -> tuple[np.ndarray, list[_Step], np.ndarray]:
    """The first observations, the steps of all copies, and the length of each one's episode."""
    first = obs = on_host(plant.reset(plant.all_copies, count(seed)))
    controller.reset()
    steps: list[_Step] = []
    playing, lengths, applied = list(range(plant.size)), np.full(plant.size, most_steps), None
    while True:
        watch(readings := Readings(obs, plant.raw))
        if not playing or len(steps) == most_steps:
            return first, steps, lengths
        actions = plant.actions.clip(wanted := controller.act(readings, applied))
        if disturb:
            applied = actions = plant.actions.clip(disturb(actions))
        outcome = plant.step(actions)
        obs, infos = on_host(outcome.obs), [outcome.infos.of(i) for i in range(plant.size)]
        steps.append(_Step(wanted, actions, outcome._replace(obs=obs), infos))
        if over := [i for i in playing if outcome.done[i]]:
            lengths[over], playing = len(steps), [i for i in playing if i not in over]


def _episodes(
    plant: Environments, seed: int, first: np.ndarray, steps: list[_Step], lengths: np.ndarray
) -> Iterator[Episode | None]:
    observations = np.array([first, *(step.outcome.obs for step in steps)])
    actions, wanted = np.array([s.actions for s in steps]), np.array([s.wanted for s in steps])
    rewards = np.array([step.outcome.reward for step in steps])
    is_clipped = ~np.isclose(wanted, plant.actions.clip(wanted), rtol=1e-6, atol=0).all(axis=2)
    for i, length in enumerate(lengths.tolist()):
        last = steps[length - 1].outcome
        if not (last.valid[i] or last.truncated[i]):
            yield None
            continue
        yield Episode(
            seed + i,
            observations[: length + 1, i],
            actions[:length, i],
            rewards[:length, i],
            [step.infos[i] for step in steps[:length]],
            bool(last.terminated[i]),
            bool(last.truncated[i]),
            bool(last.valid[i]),
            last.success[i],
            int(is_clipped[:length, i].sum()),
        )


class Score(NamedTuple):
    seed: int
    total: float
    length: int
    success: bool | None
    timed_out: bool  # cut short by the environment
    capped: bool  # cut short by eval.max_steps
    clipped: int  # a controller's actions that lay outside the bounds

    @classmethod
    def of(cls, episode: Episode) -> "Score":
        timed_out = episode.truncated and not episode.terminated
        capped = not (episode.terminated or episode.truncated)
        total, length = sum(episode.rewards.tolist()), len(episode.rewards)
        return cls(episode.seed, total, length, episode.success, timed_out, capped, episode.clipped)


def summarize(step: int, episodes: Sequence[Score]) -> Evaluation:
    totals, lengths, successes = zip(
        *((e.total, e.length, e.success) for e in episodes), strict=True
    )
    reported = any(s is not None for s in successes)
    rate = sum(bool(s) for s in successes) / len(episodes) if reported else None
    return Evaluation(
        step, float(np.mean(totals)), float(np.std(totals)), float(np.mean(lengths)), rate
    )


def notices(episodes: Sequence[Score], wanted_limit: int | None) -> Iterator[tuple[str, str]]:
    """A kind of warning and its message, where the episodes' length is not what was meant."""
    if capped := [episode.length for episode in episodes if episode.capped]:
        yield "cap", (
            f"The environment has no time limit, so evaluation episodes are cut at {capped[0]:,} "
            "steps. Change that with eval.max_steps, or set env.max_episode_steps."
        )  # fmt: skip
    if notice := inner_limit((e.length for e in episodes if e.timed_out), wanted_limit):
        yield "inner limit", notice


def beyond_bounds(name: str, episodes: Sequence[Score]) -> str | None:
    if not (clipped := sum(episode.clipped for episode in episodes)):
        return None
    steps = sum(episode.length for episode in episodes)
    return f"{clipped:,} of {name}'s {steps:,} actions lay outside the bounds, and were clipped."


def inner_limit(timed_out_lengths: Iterable[int], wanted_limit: int | None) -> str | None:
    lengths = Counter(timed_out_lengths)
    if wanted_limit and len(lengths) == 1 and lengths.total() > 1 and min(lengths) < wanted_limit:
        return (
            f"Episodes end after {min(lengths):,} steps, although env.max_episode_steps is "
            f"{wanted_limit:,}: a limit inside the environment wins. Raise that one, perhaps in "
            "env.kwargs."
        )
    return None


Columns = dict[str, np.ndarray]


def columns(episode: Episode, plant: Environments) -> Columns:
    """A row holds an observation, the action taken then, and the reward and info it led to."""
    steps = np.arange(len(episode.rewards))
    table: Columns = {"step": steps}
    if plant.dt:
        table["time"] = (steps * plant.dt).round(12)
    for index in plant.observations.plain_entries():
        table[plant.observations.name(index)] = episode.observations[:-1, index].copy()
    table |= {f"action[{i}]": column for i, column in enumerate(episode.actions.T)}
    if signals := plant.simulator.source.signal_names():
        names = ["step", "time", *signals]
        if len({*names, "reward", "controller", "seed"}) == len(names) + 3:  # or two would merge
            table = dict(zip(names, table.values(), strict=True))
    return table | {"reward": episode.rewards} | _info_columns(episode)


def figures(episode: Episode, plant: Environments) -> dict[str, float]:
    found = action_figures(episode.actions.astype(np.float64), plant.actions)
    given = {name: values[~np.isnan(values)] for name, values in _info_columns(episode).items()}
    found |= {name: float(values.mean()) for name, values in given.items()}
    return found | {f"last_{name}": float(values[-1]) for name, values in given.items()}


def _info_columns(episode: Episode) -> Columns:
    """With NaN at the steps that lack an entry."""
    table: Columns = {}
    for step, info in enumerate(episode.infos):
        for name, value in numbers(info):
            if name not in table:
                table[name] = np.full(len(episode.infos), np.nan)
            table[name][step] = value
    return table


def action_figures(actions: np.ndarray, bounds: Actions) -> dict[str, float]:
    """`actions` has a row for each step."""
    reach = np.abs(actions - bounds.centre)[:, bounds.radius > 0] / bounds.radius[bounds.radius > 0]
    changes = np.abs(np.diff(actions, axis=0))
    return {
        "action_effort": float(np.sqrt(np.mean(actions**2))),
        "action_change": float(changes.mean()) if changes.size else 0.0,
        "share_at_bound": float((reach > SATURATED).any(axis=1).mean()),
    }
