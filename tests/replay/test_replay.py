import numpy as np
import pytest
import torch
from helpers import empty_learner
from scipy import stats

from rltrain.replay.buffer import Store
from rltrain.replay.samplers import LAP, Recent, Uniform
from rltrain.replay.transitions import Transitions

CPU = torch.device("cpu")


def generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("sizes", [[1] * 5, [2, 2, 1], [1, 4], [5]], ids=str)
def test_the_buffer_overwrites_its_oldest_rows(sizes):
    buffer = Store(3, 1, 1, CPU)
    for i in np.split(np.arange(5.0)[:, None], np.cumsum(sizes)[:-1]):
        buffer.add(Transitions(i, -i, 10 * i[:, 0], i + 1, np.full(len(i), 0.5)))
    batch = buffer.gather(torch.arange(3))
    expected = [[3, 4, 2], [-3, -4, -2], [30, 40, 20], [4, 5, 3], [0.5] * 3]
    assert [field.flatten().tolist() for field in list(vars(batch).values())[:5]] == expected
    assert batch.reward.shape == batch.discount.shape == (3,)


@pytest.mark.parametrize(
    ("overrides", "rows"),
    [
        ("steps=101 env.num_envs=4", 104),
        ("steps=101 hparams.buffer_size=50", 50),
        ("steps=100 replay=her", 500),
    ],
)
def test_the_buffer_is_no_larger_than_the_run_needs(overrides, rows):
    assert empty_learner(*overrides.split()).replay.capacity == rows


def test_uniform_sampling_covers_the_filled_rows_evenly():
    sampler = Uniform(generator(), CPU)
    sampler.added(range(7), 7)
    counts = sampler.sample(70_000).bincount()
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("recency", [1, 2.5])
@pytest.mark.parametrize(("added", "ranks"), [(4, [0, 1, 2, 3]), (12, [3, 4, 0, 1, 2])])
def test_recent_sampling_favours_the_newest_rows_also_once_the_ring_has_wrapped(
    recency, added, ranks
):
    sampler = Recent(generator(), CPU, recency)
    for row in range(added):
        sampler.added(range(row, row + 1), min(row + 1, 5))
    resumed = Recent(generator(), CPU, recency)
    resumed.load_state_dict(sampler.state_dict())
    chances = np.diff(np.linspace(0, 1, len(ranks) + 1) ** (recency + 1))[ranks]
    assert stats.chisquare(resumed.sample(70_000).bincount(), 70_000 * chances).pvalue > 0.001


def test_lap_samples_in_proportion_to_priority():
    size = 2500
    sampler = LAP(generator(), CPU, capacity=5000, alpha=0.4)
    sampler.added(range(size), size)
    errors = torch.randn(2, size, generator=generator()) * torch.linspace(0, 40, size)
    sampler.update(torch.arange(size), errors)
    priorities = errors.double().abs().amax(0).clamp(min=1) ** 0.4
    counts = sampler.sample(300_000).bincount()
    assert len(counts) == size
    assert stats.chisquare(counts, priorities / priorities.sum() * 300_000).pvalue > 0.01


def test_lap_gives_new_rows_the_highest_priority_and_refreshes_it():
    sampler = LAP(generator(), CPU, capacity=4, alpha=0.5)
    sampler.added(range(1), 1)
    sampler.update(torch.tensor([0]), torch.tensor([[-81.0]]))
    sampler.update(torch.tensor([0]), torch.tensor([[4.0]]))
    sampler.added(range(1, 2), 2)
    assert sampler.priorities[:2].tolist() == [2, 9]
    sampler.update(torch.tensor([1]), torch.tensor([[0.1]]))
    sampler.after_update(250)
    sampler.added(range(2, 3), 3)
    assert sampler.priorities[:4].tolist() == [2, 1, 2, 0]
