"""Each kind of exploration noise has the statistics that its equations give."""

import copy

import numpy as np
import pytest
import torch
from helpers import settings
from scipy import signal

from rltrain.training.noise import make_exploration


def noise(*overrides, num_envs=1):
    return make_exploration(settings(*overrides).noise, (num_envs, 2), seed=0, time_limit=1000)


def series(source, steps=20_000, at=0):
    return np.array([source.perturb(np.zeros(source.shape), at)[0] for _ in range(steps)])


@pytest.mark.parametrize(("name", "slope"), [("gaussian", 0), ("pink", -1)])
def test_spectrum_variance_and_independence(name, slope):
    values = series(noise(f"noise={name}", "noise.sigma=0.1"), 50_000)
    frequencies, power = signal.periodogram(values[:, 0].reshape(-1, 1000))
    fitted = np.polyfit(np.log(frequencies[1:-1]), np.log(power.mean(axis=0)[1:-1]), 1)[0]
    assert fitted == pytest.approx(slope, abs=0.05)
    assert values.std(axis=0) == pytest.approx(0.1, rel=0.06)
    assert abs(np.corrcoef(values.T)[0, 1]) < 0.06


def test_ou_has_the_known_correlation_and_restarts_at_each_episode():
    source = noise("noise=ou", "noise.sigma=0.05", "noise.theta=0.4", "noise.dt=0.5")
    x = series(source)[:, 0]
    assert np.corrcoef(x[:-1], x[1:])[0, 1] == pytest.approx(0.8, abs=0.02)
    assert x.var() == pytest.approx(0.05**2 * 0.5 / (1 - 0.8**2), rel=0.08)
    firsts = [source.new_episodes([0]) or series(source, 1) for _ in range(3000)]
    assert np.var(firsts) == pytest.approx(0.05**2 * 0.5, rel=0.08)


def test_sigma_decays_linearly_then_stays():
    source = noise("noise.sigma=0.3", "noise.final_sigma=0.1", "noise.decay_steps=100")
    assert [source.sigma(t) for t in (0, 50, 100, 900)] == pytest.approx([0.3, 0.2, 0.1, 0.1])


def test_noisy_actions_stay_in_range():
    values = series(noise("noise.sigma=5"), 100)
    assert (values.min(), values.max()) == (-1, 1)


@pytest.mark.parametrize("name", ["gaussian", "ou", "pink"])
def test_each_environment_has_noise_of_its_own_which_anothers_new_episode_leaves_alone(name):
    source = noise(f"noise={name}", num_envs=2)
    values = []
    for step in range(3000):
        values.append(source.draw()[:, 0])
        if step % 2:
            source.new_episodes([0])
    restarted, unbroken = np.transpose(values)
    assert abs(np.corrcoef(restarted, unbroken)[0, 1]) < 0.1
    assert abs(np.corrcoef(restarted[1:-1:2], restarted[2::2])[0, 1]) < 0.1
    assert (np.corrcoef(unbroken[1:-1:2], unbroken[2::2])[0, 1] > 0.5) == (name != "gaussian")


def is_repeated(act, steps):
    """Marks each action that equals the one before it in its environment."""
    actions = np.array([act() for _ in range(steps)])
    return (actions[1:] == actions[:-1]).all(axis=2)


@pytest.mark.parametrize("sigma", [0, 0.1, 0.3, None])
def test_holding_repeats_actions_as_often_as_sigma_says_and_most_in_warm_up(sigma):
    level = sigma or 0
    source = noise(
        "noise=holding", f"noise.sigma={level}", f"noise.final_sigma={level}", num_envs=500
    )
    rng = np.random.default_rng(0)

    def act():
        outputs = rng.uniform(-0.1, 0.1, source.shape)
        return source.random() if sigma is None else source.perturb(outputs, 0)

    assert not is_repeated(act, 1000).any()  # no episode has lasted its full time yet
    # A repeat lasts 10 to 100 steps, log-uniformly, and the wait for one is geometric.
    length = 90 / np.log(10)
    chance = 0.02 * (1 if sigma is None else sigma)
    expected = chance * length / (1 + chance * length)
    assert is_repeated(act, 2000).mean() == pytest.approx(expected, rel=0.08)


def test_a_robot_that_falls_early_gets_no_repeats_and_an_episodes_end_ends_one():
    source = noise("noise=holding", num_envs=50)
    for _ in range(4):
        assert not is_repeated(source.random, 999).any()
        source.new_episodes(np.arange(50))
    assert is_repeated(source.random, 1200)[-1].sum() > 10
    last = source.random()
    source.new_episodes(np.arange(50))
    assert (source.random() != last).all()


def test_repeats_go_on_from_a_saved_state_and_work_on_tensors():
    source = noise("noise=holding", num_envs=20)
    restored = noise("noise=holding", num_envs=20)
    assert is_repeated(source.random, 1200)[-1].any()
    restored.load_state_dict(copy.deepcopy(source.state_dict()))
    for _ in range(100):
        expected = source.perturb(np.zeros((20, 2), np.float32), 0)
        assert restored.perturb(torch.zeros(20, 2), 0).numpy() == pytest.approx(expected)
