"""TD7's policy checkpoints, on hand-made episodes."""

import torch
from helpers import one_step, settings

from rltrain.agents.td7 import PolicyCheckpoints
from rltrain.training.run import Schedule


def play(scores, *overrides):
    """Episodes of two steps. After each: the updates owed, and the episode of the champion."""
    chosen = settings("algo=td7", "hparams.warmup_steps=0", *overrides)
    network = torch.nn.Linear(1, 1)
    schedule = Schedule(
        chosen.hparams, PolicyCheckpoints(network, chosen.algo, chosen.hparams.warmup_steps)
    )
    history = []
    for episode, score in enumerate(scores):
        network.bias.data.fill_(episode)
        for t in (1, 2):
            assert schedule.owed == 0
            total = 2 * episode + t
            step = one_step(ends="terminated" if t == 2 else None, total=score, length=t)
            schedule.observe(step, total - 1, total)
        history.append((schedule.owed, int(schedule.selection.weights()["bias"])))
        schedule.owed = 0
    return history


def test_at_first_one_episode_decides():
    assert play([5, 3, 7]) == [(2, 0), (2, 0), (2, 2)]


def test_later_the_worst_of_several_decides_against_a_lowered_best():
    late = ("algo.checkpoint_after=3", "algo.checkpoint_episodes=3", "algo.checkpoint_reset=0.5")
    history = play([4, 10, 9, 4, 6, 9, 8, 5.5], *late)
    assert history == [(2, 0), (2, 1), (0, 1), (4, 1), (0, 1), (0, 1), (6, 6), (2, 6)]


def test_a_negative_best_is_lowered_too():
    late = ("algo.checkpoint_after=1", "algo.checkpoint_episodes=1")
    assert play([-10, -10.5], *late) == [(2, 0), (2, 1)]
