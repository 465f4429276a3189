"""Plays a controller in an environment, and scores its episodes.

`rollout` plays the episodes of every evaluation, recording and video. `scored_episodes` chooses
the seeds that count for a score, and `Score` is what is kept of each episode.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.base import Environments, Outcome
from rltrain.policy.base import Controller, Readings, close_loop
from rltrain.policy.policy import Policy
from rltrain.runs.evaluations import Evaluation
from rltrain.support.arrays import on_host
from rltrain.support.errors import placed

DEFAULT_CAP = 5_000  # This is the default of eval.max_steps.
# An episode is followed this far past the default cap, to see whether it has a time limit after
# all. A larger number finds longer limits, and wastes more time on an episode that never ends.
FURTHEST = 100_000


class Episode(NamedTuple):
    """One episode, with an entry for each step and one more observation."""

    seed: int
    observations: np.ndarray
    actions: np.ndarray  # The environment got these, after clipping.
    rewards: np.ndarray
    infos: list[dict[str, Any]]
    terminated: bool
    truncated: bool  # If both flags are false, the `Limit` has cut the episode short.
    is_end_seen: bool  # An environment that resets itself may hide its last observation.
    success: bool | None
    clipped: int  # So many of the controller's actions lay outside the bounds.


class Limit:
    """The number of steps after which an episode is cut short.

    The default cap is meant for environments that never end. So unless the limit `is_firm`, the
    first episode to reach that cap is played on, and shows whether the environment does end.
    """

    def __init__(
        self, envs: Environments, max_steps: int, repeats: int = 1, is_firm: bool = False
    ) -> None:
        """One of `max_steps` stands for `repeats` steps of the environment."""
        self.steps = envs.time_limit or max_steps * repeats
        may_end_later = max_steps == DEFAULT_CAP and not is_firm and not envs.time_limit
        self.furthest = FURTHEST * repeats if may_end_later else self.steps

    def settle(self, was_truncated: bool) -> None:
        """Fixes the limit for good, once an episode has gone past `steps`."""
        if was_truncated:
            self.steps = self.furthest
        else:
            self.furthest = self.steps


class Player(NamedTuple):
    """A controller, with the environments in which it is scored."""

    envs: Environments
    controller: Controller
    limit: Limit


def scored_episodes(
    players: Sequence[Player], first_seed: int, episodes: int, share: int = 0, shares: int = 1
) -> Iterator[Sequence[Episode]]:
    """Yields an episode of each player for each seed, until `episodes` seeds have been played.

    A seed on which any player's episode fails is dropped for all, and a later seed replaces it.
    Several processes can divide the seeds into `shares`, and then each plays its own `share`.
    """
    rollouts = []
    for envs, controller, limit in players:
        seeds = count(first_seed + share * envs.size, shares * envs.size)
        rollouts.append(rollout(envs, controller, seeds, limit))
    by_seed: Any = zip(*rollouts, strict=True)
    size = players[-1].envs.size
    wanted = sum(i // size % shares == share for i in range(episodes))
    return islice(filter(all, by_seed), wanted)


def rollout(
    envs: Environments,
    controller: Controller,
    seeds: Iterable[int],
    limit: Limit,
    watch: Callable[[Readings], None] = lambda _: None,
    disturb: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[Episode | None]:
    """Yields an episode of each environment for each seed. Environment i gets the seed plus i.

    An environment plays only that one episode, so short episodes are not favoured. None stands
    for an episode that failed and may be skipped. `watch` sees every observation, and `disturb`
    changes the controller's actions.
    """
    if isinstance(controller, Policy):
        controller.allow_recording()
    for seed in seeds:
        played = _Round(envs, seed, limit.furthest, watch, disturb)
        try:
            close_loop(played, controller)
        except Exception as error:
            placed(error, f"in the evaluation episode with seed {seed},")
            raise
        late = np.flatnonzero(played.lengths > limit.steps)
        if late.size:
            limit.settle(any(played.outcomes[played.lengths[i] - 1].truncated[i] for i in late))
        yield from played.episodes(limit.steps)


class _Round:
    """One episode in each environment, as a `System` that keeps all that happens."""

    def __init__(
        self,
        envs: Environments,
        seed: int,
        most_steps: int,
        watch: Callable[[Readings], None],
        disturb: Callable[[np.ndarray], np.ndarray] | None,
    ) -> None:
        self.envs = envs
        self.seed = seed
        self.most_steps = most_steps
        self.watch = watch
        self.disturb = disturb
        self.applied: np.ndarray | None = None
        self.playing = list(range(envs.size))
        self.lengths = np.full(envs.size, most_steps)
        self.observations: list[np.ndarray] = []
        self.wanted: list[np.ndarray] = []
        self.actions: list[np.ndarray] = []
        self.outcomes: list[Outcome] = []
        self.infos: list[list[dict[str, Any]]] = []

    def begin(self) -> Readings:
        return self._observe(on_host(self.envs.reset(self.envs.all_copies, count(self.seed))))

    def step(self, actions: np.ndarray) -> Readings | None:
        envs = self.envs
        self.wanted.append(actions)
        actions = envs.actions.clip(actions)
        if self.disturb:
            actions = envs.actions.clip(self.disturb(actions))
            self.applied = actions
        outcome = envs.step(actions)
        obs = on_host(outcome.obs)
        self.actions.append(actions)
        self.outcomes.append(outcome._replace(obs=obs))  # A GPU's tensor is not kept alive.
        self.infos.append([outcome.infos.of(i) for i in range(envs.size)])

        steps = len(self.outcomes)
        done = [i for i in self.playing if outcome.done[i]]
        if done:
            self.lengths[done] = steps
            self.playing = [i for i in self.playing if i not in done]
        readings = self._observe(obs)
        return readings if self.playing and steps < self.most_steps else None

    def _observe(self, obs: np.ndarray) -> Readings:
        self.observations.append(obs)
        readings = Readings(obs, self.envs.raw)
        self.watch(readings)
        return readings

    def episodes(self, most_steps: int) -> Iterator[Episode | None]:
        """Yields each environment's episode, cut to `most_steps`, or None if it failed."""
        observations = np.array(self.observations)
        actions = np.array(self.actions)
        wanted = np.array(self.wanted)
        rewards = np.array([outcome.reward for outcome in self.outcomes])
        is_within = np.isclose(wanted, self.envs.actions.clip(wanted), rtol=1e-6, atol=0)
        is_clipped = ~is_within.all(axis=2)
        for i, length in enumerate(np.minimum(self.lengths, most_steps).tolist()):
            last = self.outcomes[length - 1]
            if not (last.valid[i] or last.truncated[i]):
                yield None
                continue
            yield Episode(
                seed=self.seed + i,
                observations=observations[: length + 1, i],
                actions=actions[:length, i],
                rewards=rewards[:length, i],
                infos=[infos[i] for infos in self.infos[:length]],
                terminated=bool(last.terminated[i]),
                truncated=bool(last.truncated[i]),
                is_end_seen=bool(last.valid[i]),
                success=last.success[i],
                clipped=int(is_clipped[:length, i].sum()),
            )


class Score(NamedTuple):
    """What is kept of an episode once it has been scored."""

    seed: int
    total: float  # This is the undiscounted return.
    length: int
    success: bool | None
    timed_out: bool  # The environment's time limit cut the episode short.
    capped: bool  # eval.max_steps cut the episode short.
    clipped: int  # So many of the controller's actions lay outside the bounds.

    @classmethod
    def of(cls, episode: Episode) -> "Score":
        return cls(
            seed=episode.seed,
            total=sum(episode.rewards.tolist()),
            length=len(episode.rewards),
            success=episode.success,
            timed_out=episode.truncated and not episode.terminated,
            capped=not (episode.terminated or episode.truncated),
            clipped=episode.clipped,
        )


def summarize(step: int, episodes: Sequence[Score]) -> Evaluation:
    """Returns the row of eval.csv for these episodes."""
    totals = [episode.total for episode in episodes]
    success_rate = None
    if any(episode.success is not None for episode in episodes):
        success_rate = sum(bool(episode.success) for episode in episodes) / len(episodes)
    return Evaluation(
        step=step,
        return_mean=float(np.mean(totals)),
        return_std=float(np.std(totals)),
        length_mean=float(np.mean([episode.length for episode in episodes])),
        success_rate=success_rate,
    )


def notices(episodes: Sequence[Score], wanted_limit: int | None) -> Iterator[tuple[str, str]]:
    """Yields a kind of warning and its message, where episodes were not as long as was meant."""
    capped = [episode.length for episode in episodes if episode.capped]
    if capped:
        message = (
            f"The environment has no time limit, so evaluation episodes are cut at {capped[0]:,} "
            "steps. Change this limit with eval.max_steps, or set env.max_episode_steps."
        )
        yield "cap", message
    timed_out = [episode.length for episode in episodes if episode.timed_out]
    notice = inner_limit(timed_out, wanted_limit)
    if notice:
        yield "inner limit", notice


def inner_limit(timed_out_lengths: Iterable[int], wanted_limit: int | None) -> str | None:
    """Returns a warning if several episodes all timed out at one length below the wanted limit."""
    lengths = Counter(timed_out_lengths)
    if wanted_limit and len(lengths) == 1 and lengths.total() > 1 and min(lengths) < wanted_limit:
        return (
            f"Episodes end after {min(lengths):,} steps, although env.max_episode_steps is "
            f"{wanted_limit:,}: a limit inside the environment ends them first. Raise that limit, "
            "perhaps in env.kwargs."
        )
    return None


def beyond_bounds(name: str, episodes: Sequence[Score]) -> str | None:
    """Returns a warning if any action of the named controller had to be clipped."""
    clipped = sum(episode.clipped for episode in episodes)
    if not clipped:
        return None
    steps = sum(episode.length for episode in episodes)
    return f"{clipped:,} of {name}'s {steps:,} actions lay outside the bounds, and were clipped."
