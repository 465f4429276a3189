import numpy as np
import pytest
import torch
from helpers import checkpoint, fail, settings, toy, train
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from scipy import stats

from rltrain.envs.environment import Environment
from rltrain.envs.episodes import Episodes
from rltrain.envs.goals import Goals
from rltrain.errors import BadInput
from rltrain.replay.buffer import ReplayBuffer, Transition
from rltrain.replay.samplers import LAP, Uniform
from rltrain.replay.writers import Hindsight, NStep

CPU = torch.device("cpu")


def generator():
    return torch.Generator().manual_seed(0)


def test_the_buffer_overwrites_its_oldest_rows():
    buffer = ReplayBuffer(3, 1, 1, CPU)
    for i in range(5):
        buffer.add(
            Transition(np.float32([i]), np.float32([-i]), 10.0 * i, np.float32([i + 1]), 0.5)
        )
    batch = buffer.gather(torch.arange(3))
    expected = [[3, 4, 2], [-3, -4, -2], [30, 40, 20], [4, 5, 3], [0.5] * 3]
    assert [field.flatten().tolist() for field in batch] == expected
    assert batch.reward.shape == batch.discount.shape == (3,)


def test_the_buffer_is_no_larger_than_the_run_needs():
    assert settings("steps=101", "env.num_envs=4").capacity == 104
    assert settings("steps=101", "hparams.buffer_size=50").capacity == 50
    assert settings("steps=100", "replay=her").capacity == 500


def test_uniform_sampling_covers_the_filled_rows_evenly():
    sampler = Uniform(generator(), CPU)
    sampler.added(6, 7)
    counts = sampler.sample(70_000).bincount()
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 0.01


def test_lap_samples_in_proportion_to_priority():
    size, sampler = 2500, LAP(generator(), CPU, capacity=5000, alpha=0.4)
    for index in range(size):
        sampler.added(index, index + 1)
    errors = torch.randn(2, size, generator=generator()) * torch.linspace(0, 40, size)
    sampler.learned(torch.arange(size), errors)
    priorities = errors.double().abs().amax(0).clamp(min=1) ** 0.4
    counts = sampler.sample(300_000).bincount()
    assert len(counts) == size
    assert stats.chisquare(counts, priorities / priorities.sum() * 300_000).pvalue > 0.01


def test_lap_gives_new_rows_the_highest_priority_and_refreshes_it():
    sampler = LAP(generator(), CPU, capacity=4, alpha=0.5)
    sampler.added(0, 1)
    sampler.learned(torch.tensor([0]), torch.tensor([[-81.0]]))
    sampler.learned(torch.tensor([0]), torch.tensor([[4.0]]))
    sampler.added(1, 2)
    assert sampler.priorities[:2].tolist() == [2, 9]
    sampler.learned(torch.tensor([1]), torch.tensor([[0.1]]))
    sampler.after_update(250)
    sampler.added(2, 3)
    assert sampler.priorities[:4].tolist() == [2, 1, 2, 0]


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
    episodes, writer = Episodes(Environment(settings(toy("Counter")).env), seed, 0), NStep(n, gamma)
    episodes.start()
    rows = [row for _ in range(60) for row in writer.write(episodes.advance(np.float32([0])))]
    rows += [] if not writer.pending else [None] * len(writer.pending)
    assert len(rows) == 60
    for row in filter(None, rows):
        check_counter_row(np.hstack(row), n, gamma)


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize(
    "envs", ["env.num_envs=1", "env.num_envs=3", "env.num_envs=2 env.subprocess=true"]
)
def test_stored_rows_never_span_a_reset(n, envs):
    train("run", toy("Counter"), f"hparams.n_step={n}", "hparams.buffer_size=70", *envs.split())
    rows = checkpoint("run")["collector"]["buffer"]["rows"].tolist()
    assert len({tuple(row[:2]) for row in rows}) == 70
    for row in rows:
        check_counter_row(row, n, 0.99)


def hindsight_rows(style, steps=10, warn=fail):
    env = Environment(settings(toy("Reach"), f"env.kwargs.style={style}").env)
    episodes, writer = Episodes(env, 0, 0), Hindsight(Goals(env, warn), 4, 0.9, seed=0)
    episodes.start()
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, 2)).astype(np.float32)
    return [row for action in actions for row in writer.write(episodes.advance(action))]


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
