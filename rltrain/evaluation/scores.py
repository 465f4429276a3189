"""What is kept of a scored episode, and what a set of them shows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rltrain.evaluation.rollout import Episode
from rltrain.runs.evaluations import Evaluation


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
