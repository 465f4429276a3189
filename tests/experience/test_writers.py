import numpy as np
import pytest
from helpers import checkpoint, fail, settings, toy, train
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from rltrain.envs.environment import Environment
from rltrain.envs.failures import Failures
from rltrain.envs.goals import Goals
from rltrain.envs.group import EnvGroup
from rltrain.envs.workers import Local
from rltrain.experience.writers import Hindsight, NStep
from rltrain.support.errors import BadInput


def written(env, writer, actions, seed=0):
    group = EnvGroup([Local(env)], seed, Failures("stop", fail), repeats=True)
    for action in actions:
        group.observe()
        (step,) = group.step([action])
        writer.prepare(step)
        group.record([step])
        yield from writer.write(step)


def check_counter_row(row, n, gamma):
    """The Counter's episode `id` terminates at t = id % 14 + 1, unless cut off at 10."""
    episode, t, _, reward, next_episode, next_t, discount = row
    terminal = episode % 14 + 1
    assert (next_episode, next_t) == (episode, min(t + n, terminal, 10))
    paid = range(int(t) + 1, int(next_t) + 1)
    assert reward == pytest.approx(sum(gamma**i * r for i, r in enumerate(paid)), rel=1e-6)
    assert discount == pytest.approx(0 if next_t == terminal else gamma ** len(paid))


@hypothesis_settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(n=st.integers(1, 12), gamma=st.floats(0.1, 1), seed=st.integers(0, 99))
def test_n_step_returns(n, gamma, seed):
    env, writer = Environment(settings(toy("Counter")).env), NStep(n, gamma)
    rows = list(written(env, writer, np.zeros((60, 1), np.float32), seed))
    rows += [] if not writer.pending else [None] * len(writer.pending)
    assert len(rows) == 60
    for row in filter(None, rows):
        check_counter_row(np.hstack(row[:5]), n, gamma)


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize(
    "envs", ["env.num_envs=1", "env.num_envs=3", "env.num_envs=2 env.subprocess=true"]
)
def test_stored_rows_never_span_a_reset(n, envs):
    train("run", toy("Counter"), f"hparams.n_step={n}", "hparams.buffer_size=70", *envs.split())
    rows = checkpoint("run")["replay"]["store"]["rows"].tolist()
    assert len({tuple(row[:2]) for row in rows}) == 70
    for row in rows:
        check_counter_row(row, n, 0.99)


def hindsight_rows(style, steps=10, warn=fail):
    env = Environment(settings(toy("Reach"), f"env.kwargs.style={style}").env)
    writer = Hindsight(Goals(env, warn, warn), 4, 0.9, seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, 2)).astype(np.float32)
    return list(written(env, writer, actions))


@pytest.mark.parametrize("style", ["either", "single", "batched"])
def test_hindsight_goals_come_from_later_in_the_same_episode(style):
    rows = hindsight_rows(style, steps=20)
    assert len(rows) == 100
    for episode in (rows[:50], rows[50:]):
        reached = [tuple(row.next_obs[:2]) for row in episode[:10]]
        for i, row in enumerate(episode[10:]):
            achieved, goal = row.next_obs[:2], row.next_obs[2:4]
            assert tuple(goal) == tuple(row.obs[2:4]) and tuple(goal) in reached[i // 4 :]
            assert tuple(achieved) == reached[i // 4] and row.discount == 0.9
            assert row.reward == -float(np.linalg.norm(achieved - goal) > 0.15)


def test_hindsight_says_which_info_it_cannot_pass():
    with pytest.raises(BadInput, match=r"info\['simulator'\]"):
        hindsight_rows("object")
