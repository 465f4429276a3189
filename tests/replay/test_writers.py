import numpy as np
import pytest
from helpers import checkpoint, toy, train

from rltrain.support.errors import BadInput


def stored_rows(*overrides, **options):
    train("run", *overrides, "eval.episodes=0", **options)
    return checkpoint("run")["replay"]["store"]["rows"].numpy()


def check_counter_row(row, n, gamma):
    """The Counter's episode `id` terminates at t = id % 14 + 1, unless cut off at 10."""
    episode, t, _, reward, next_episode, next_t, discount = row
    terminal = episode % 14 + 1
    assert (next_episode, next_t) == (episode, min(t + n, terminal, 10))
    paid = range(int(t) + 1, int(next_t) + 1)
    assert reward == pytest.approx(sum(gamma**i * r for i, r in enumerate(paid)), rel=1e-6)
    assert discount == pytest.approx(0 if next_t == terminal else gamma ** len(paid))


@pytest.mark.parametrize("n", [1, 2, 4, 12])
@pytest.mark.parametrize(
    "envs", ["env.num_envs=1", "env.num_envs=3", "env.num_envs=2 env.subprocess=true"]
)
def test_stored_rows_hold_n_step_returns_and_never_span_a_reset(n, envs):
    few_updates = "hparams.warmup_steps=116"  # The checked columns ignore the policy.
    rows = stored_rows(toy("Counter"), f"hparams.n_step={n}", few_updates, *envs.split()).tolist()
    assert len({tuple(row[:2]) for row in rows}) == len(rows) >= 120 - 3 * (n - 1)
    for row in rows:
        check_counter_row(row, n, 0.99)


def hindsight_rows(style):
    return stored_rows(toy("Reach"), "replay=her", f"env.kwargs.style={style}", stop_at=20)


@pytest.mark.parametrize("style", ["either", "single", "batched"])
def test_hindsight_goals_come_from_later_in_the_same_episode(style):
    rows = hindsight_rows(style)
    assert len(rows) == 100
    for episode in (rows[:50], rows[50:]):
        obs, _, reward, next_obs, discount = np.split(episode, [6, 8, 9, 15], axis=1)
        reached = [tuple(row[:2]) for row in next_obs[:10]]
        for i in range(10, 50):
            achieved = next_obs[i, :2]
            goal = next_obs[i, 2:4]
            t = (i - 10) // 4
            assert tuple(goal) == tuple(obs[i, 2:4]) and tuple(goal) in reached[t:]
            assert tuple(achieved) == reached[t] and discount[i] == pytest.approx(0.99)
            assert reward[i] == -float(np.linalg.norm(achieved - goal) > 0.15)


def test_hindsight_says_which_info_it_cannot_pass():
    with pytest.raises(BadInput, match=r"info\['simulator'\]"):
        hindsight_rows("object")
