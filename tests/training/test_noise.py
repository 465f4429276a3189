import numpy as np
import pytest
from helpers import settings
from scipy import signal

from rltrain.controllers.noise import make_exploration


def noise(*overrides, copies=1):
    return make_exploration(settings(*overrides).noise, (copies, 2), seed=0, time_limit=1000)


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
def test_each_copy_has_noise_of_its_own_which_anothers_new_episode_leaves_alone(name):
    source = noise(f"noise={name}", copies=2)
    values = []
    for step in range(3000):
        values.append(source.draw()[:, 0])
        if step % 2:
            source.new_episodes([0])
    restarted, unbroken = np.transpose(values)
    assert abs(np.corrcoef(restarted, unbroken)[0, 1]) < 0.1
    assert abs(np.corrcoef(restarted[1:-1:2], restarted[2::2])[0, 1]) < 0.1
    assert (np.corrcoef(unbroken[1:-1:2], unbroken[2::2])[0, 1] > 0.5) == (name != "gaussian")


def test_the_default_has_wild_and_calm_episodes_after_a_warm_up_of_long_pushes():
    source = noise("noise=auto", "noise.sigma=0.1", "noise.final_sigma=0.1", copies=2000)
    warm_up = np.array([source.random()[:, 0] for _ in range(1000)])
    assert np.corrcoef(warm_up[:-1].ravel(), warm_up[1:].ravel())[0, 1] > 0.7
    assert warm_up.std(axis=0).min() > 0.4
    later = np.array([source.perturb(np.zeros(source.shape), 0)[:, 0] for _ in range(1000)])
    strengths = np.sqrt((later**2).mean(axis=0)) / 0.1
    assert np.quantile(strengths, [0.5, 0.9]) == pytest.approx([0.25, 2 * 0.9**3], rel=0.25)
