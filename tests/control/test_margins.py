from functools import partial

import control
import numpy as np
import pytest
from task_plants import LAG, PI, bench, write

from rltrain.control.scorer import Scorer
from rltrain.evaluation.baseline import NamedController


def figures_of_pi(loop, kp, ki):
    named = NamedController("task_plants:PI", "baseline", None, {"kp": kp, "ki": ki})
    return Scorer(loop).score(partial(named.controlling, loop), in_full=True).figures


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
    assert found["u", "gain_margin"] == pytest.approx(gain, rel=0.1)
    assert found["u", "delay_margin"] == pytest.approx(np.radians(phase) / crossover, rel=0.1)
    assert found["y", "overshoot"] == pytest.approx(step["Overshoot"], rel=0.1)
    assert found["y", "settling_time"] == pytest.approx(step["SettlingTime"], rel=0.1)
    assert found["y", "offset"] < 1e-4


def test_proportional_control_shows_its_offset_and_an_unstable_loop_has_no_margins():
    inputs = {"u": {"min": -20, "max": 20, "delay": 1}}
    with bench(write(**LAG | {"inputs": inputs}, plant="task_plants:SCIPY_LAG")) as opened:
        mild = figures_of_pi(opened, kp=1, ki=0)
        unstable = figures_of_pi(opened, kp=4, ki=0)
    assert mild["y", "offset"] == pytest.approx(1 / (1 + 2 * PI().kp), rel=1e-3)
    assert (unstable["u", "gain_margin"], unstable["u", "delay_margin"]) == (1, 0)
