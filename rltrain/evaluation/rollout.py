"""Plays a controller on a plant. Every evaluation, recording and video comes from here."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rltrain.controllers.base import Controller, Readings
from rltrain.plants.base import Outcome, Plant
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
        self, plant: Plant, max_steps: int, repeats: int = 1, is_firm: bool = False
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
    plant: Plant,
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
    plant: Plant,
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
        if over := [i for i in playing if outcome.is_over[i]]:
            lengths[over], playing = len(steps), [i for i in playing if i not in over]


def _episodes(
    plant: Plant, seed: int, first: np.ndarray, steps: list[_Step], lengths: np.ndarray
) -> Iterator[Episode | None]:
    observations = np.array([first, *(step.outcome.obs for step in steps)])
    actions, wanted = np.array([s.actions for s in steps]), np.array([s.wanted for s in steps])
    rewards = np.array([step.outcome.reward for step in steps])
    is_clipped = ~np.isclose(wanted, plant.actions.clip(wanted), rtol=1e-6, atol=0).all(axis=2)
    for i, length in enumerate(lengths.tolist()):
        last = steps[length - 1].outcome
        if not (last.is_step[i] or last.truncated[i]):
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
            bool(last.is_step[i]),
            last.success[i],
            int(is_clipped[:length, i].sum()),
        )
