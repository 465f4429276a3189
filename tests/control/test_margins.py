from functools import partial

import control
import numpy as np
import pytest
from random_loops import Loop
from scipy.optimize import brentq
from task_plants import LAG, PI, bench, write

from rltrain.control.scorer import Scorer
from rltrain.control.task import MARGINS
from rltrain.evaluation.baseline import NamedController


@pytest.fixture(autouse=True)
def _with_few_episodes(monkeypatch):
    monkeypatch.setattr("rltrain.control.scorer.FAST_EPISODES", 4)


def card_of(loop, name, **arguments):
    named = NamedController(name, "baseline", None, arguments)
    return Scorer(loop).score(partial(named.controlling, loop), in_full=True)


def figures_of_pi(loop, kp, ki):
    return card_of(loop, "task_plants:PI", kp=kp, ki=ki).figures


@pytest.mark.parametrize(("kp", "ki", "delay"), [(1.0, 0.12, 2), (2.0, 0.15, 1)])
def test_the_review_of_a_linear_loop_agrees_with_python_control(kp, ki, delay):
    dt = 0.5
    inputs = {"u": {"min": -20, "max": 20, "delay": delay}}
    changes = {"dt": dt, "duration": 80, "states": {"x": 0, "y": 0}, "inputs": inputs}
    with bench(write(**LAG | changes, plant="task_plants:lags")) as opened:
        found = figures_of_pi(opened, kp, ki)

    z = control.tf([1, 0], [1], dt)
    plant = control.tf([1], [3, 4, 1]).sample(dt) / z ** round(delay / dt)
    loop = (kp + ki * z / (z - 1)) * plant
    frequencies = np.linspace(0.01, 3, 600)
    gain, phase, _, crossover = control.margin(control.frd(loop, frequencies, smooth=True))
    step = control.step_info(control.feedback(loop), 80)
    assert found["u", "gain_margin"] == pytest.approx(gain, rel=0.01)
    assert found["u", "delay_margin"] == pytest.approx(np.radians(phase) / crossover, rel=0.01)
    assert found["y", "overshoot"] == pytest.approx(step["Overshoot"], rel=0.1)
    assert found["y", "settling_time"] == pytest.approx(step["SettlingTime"], rel=0.1)
    assert found["y", "offset"] < 1e-6


def test_proportional_control_shows_its_offset_and_an_unstable_loop_has_no_margins():
    inputs = {"u": {"min": -20, "max": 20, "delay": 1}}
    with bench(write(**LAG | {"inputs": inputs}, plant="task_plants:SCIPY_LAG")) as opened:
        mild = figures_of_pi(opened, kp=1, ki=0)
        unstable = figures_of_pi(opened, kp=4, ki=0)
    assert mild["y", "offset"] == pytest.approx(1 / (1 + 2 * PI().kp), rel=1e-3)
    assert np.isnan([unstable["u", figure] for figure in MARGINS]).all()


def test_a_loop_that_is_pinned_at_a_bound_has_no_margins():
    with bench(write(**LAG, plant="task_plants:SCIPY_LAG")) as opened:
        wrong_sign = card_of(opened, "task_plants:PI", kp=-1, ki=-0.3)
    assert not wrong_sign.settles
    assert np.isnan([wrong_sign.figures["u", figure] for figure in MARGINS]).all()


def test_a_narrow_window_of_instability_is_not_stepped_over():
    changes = {"dt": 0.05, "duration": 12, "inputs": {"u": {"min": -20, "max": 20}}}
    with bench(write(**LAG | changes, plant="task_plants:RESONANT")) as opened:
        found = figures_of_pi(opened, kp=0.45, ki=0.003)
    assert found["u", "delay_margin"] == pytest.approx(0.47, rel=0.03)


def test_a_loop_that_is_unstable_at_the_end_of_a_parameters_range_fails():
    inputs = {"u": {"min": -20, "max": 20, "delay": 1}}
    changes = {"inputs": inputs, "states": {"y": 0}, "plant": "task_plants:weighed"}
    cards = []
    for masses in ([5, 7], [3, 7]):
        with bench(write(**LAG | changes, parameters={"mass": masses})) as opened:
            cards.append(card_of(opened, "task_plants:PI", kp=6, ki=0.6))
    narrow, wide = cards
    assert not narrow.faults and narrow.figures["u", "gain_margin"] < 1.5
    assert "mass at 3" in wide.faults[0].text and np.isnan(wide.figures["u", "gain_margin"])


def test_a_satellite_bears_any_gain_at_one_input_but_little_at_both():
    inputs = {name: {"min": -20, "max": 20} for name in ("u1", "u2")}
    outputs = {name: {"setpoint": [-1, 1]} for name in ("y1", "y2")}
    changes = {"dt": 0.004, "duration": 2, "inputs": inputs, "outputs": outputs}
    with bench(write(**LAG | changes, plant="task_plants:SATELLITE")) as opened:
        found = card_of(opened, "task_plants:unit_feedback").figures
    assert min(found["u1", "gain_margin"], found["u2", "gain_margin"]) > 25
    assert found["u1", "disk_margin"] == pytest.approx(1.1, abs=0.03)


def test_a_loop_that_is_unstable_far_too_slowly_to_be_seen_fails():
    loop = Loop.drawn(3)

    def with_gain(factor):
        return loop._replace(gains={k: [factor * x for x in v] for k, v in loop.gains.items()})

    factor = brentq(lambda factor: with_gain(factor).largest_pole() - 1.00005, 0.3, 30)
    assert [fault.kind for fault in with_gain(factor).measured().faults] == ["unstable"]
