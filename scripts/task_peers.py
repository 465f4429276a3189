"""What scripts/task-check compares with: a nonlinear MPC, and two plants from other projects."""

import sys
import warnings
from itertools import product
from typing import Any
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
from equations import reactor
from scipy.integrate import odeint

from rltrain.control.cost import CLEARANCE, LIMIT_COST, MOVE_COST

QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": 0}
SENSOR_COVARIANCE = np.diag([0.0003, 0.05]) ** 2
# The feed steps once in an episode, which the filter treats as a slow random walk.
DRIFT_COVARIANCE = np.diag([0, 0, 0.005])


class ReactorMPC:
    """A model predictive controller that knows examples/reactor.yaml: equations, noise and cost.

    An extended Kalman filter estimates the state and the feed, which is not measured.
    """

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            import casadi
            import do_mpc

        model = do_mpc.model.Model("discrete")
        x = model.set_variable("_x", "x", 2)
        last = model.set_variable("_x", "last")
        coolant = model.set_variable("_u", "coolant")
        feed = model.set_variable("_tvp", "feed")
        wanted = model.set_variable("_tvp", "wanted")

        def slope(x: Any) -> Any:
            rate = 7.2e10 * casadi.exp(-8750 / x[1]) * x[0]
            heat = 5e4 / 239 * rate + 5e4 / 23900 * (coolant - x[1])
            return casadi.vertcat(1 - x[0] - rate, feed - x[1] + heat)

        for _ in range(8):  # Eight steps of the midpoint rule make one sample.
            x = x + 0.025 * slope(x + 0.0125 * slope(x))
        model.set_rhs("x", x)
        model.set_rhs("last", coolant)
        error = (x[0] - wanted) / 0.03
        heat = (x[1] - 324) / 6
        move = (coolant - last) / 20
        # Each absolute value in the cost is a pair of soft constraints: a size, a bound, a price.
        terms = {
            "error": (error, 0, 1),
            "heat": (heat, 0.5 - CLEARANCE, LIMIT_COST),
            "move": (move, 0, MOVE_COST),
        }
        for name, (size, *_) in terms.items():
            model.set_expression(name, size)
        model.setup()
        mpc = do_mpc.controller.MPC(model)
        mpc.set_param(n_horizon=15, t_step=0.2, nlpsol_opts=QUIET)
        mpc.set_objective(lterm=casadi.DM(0), mterm=casadi.DM(0))
        mpc.set_rterm(coolant=0)
        for (name, (_, bound, price)), sign in product(terms.items(), (1, -1)):
            mpc.set_nl_cons(f"{name}{sign}", sign * model.aux[name], bound, True, price)
        mpc.bounds["lower", "_u", "coolant"] = 290
        mpc.bounds["upper", "_u", "coolant"] = 310
        self.known = mpc.get_tvp_template()
        mpc.set_tvp_fun(lambda _: self.known)
        mpc.setup()
        self.mpc = mpc

    def reset(self) -> None:
        self.x: Any = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        if self.x is None:
            self._start(obs[:2])
        else:
            self._filter(obs[:2])
        self.known["_tvp", :, "feed"] = self.x[2]
        self.known["_tvp", :, "wanted"] = float(obs[2])
        self.action = self.mpc.make_step(np.append(self.x[:2], self.action)).ravel()
        return self.action

    def _start(self, readings: np.ndarray) -> None:
        self.x = np.append(readings, 350.0)
        self.covariance = np.diag([*SENSOR_COVARIANCE.diagonal(), 1 / 3])
        self.action = np.array([295.0])
        self.mpc.x0 = np.append(self.x[:2], self.action)
        self.mpc.u0 = self.action
        self.mpc.set_initial_guess()

    def _filter(self, readings: np.ndarray) -> None:
        """Takes one step of the Kalman filter, whose Jacobian comes from finite differences."""
        ahead = self._following(self.x)
        nudged = np.array([self._following(self.x + nudge) for nudge in 1e-4 * np.eye(3)])
        jacobian = (nudged - ahead).T / 1e-4
        covariance = jacobian @ self.covariance @ jacobian.T + DRIFT_COVARIANCE
        gain = covariance[:, :2] @ np.linalg.inv(covariance[:2, :2] + SENSOR_COVARIANCE)
        self.x = ahead + gain @ (readings - ahead[:2])
        self.covariance = covariance - gain @ covariance[:2]

    def _following(self, x: np.ndarray) -> np.ndarray:
        """Returns the two states and the feed after one sample."""
        u = (self.action[0], x[2])
        states = odeint(lambda state, t: reactor(t, state, u, {}), x[:2], [0, 0.2])[1]
        return np.append(states, x[2])


def pc_gym_settings() -> dict[str, Any]:
    return {
        "model": "cstr",
        "N": 120,
        "tsim": 26,
        "SP": {"Ca": [0.85] * 60 + [0.9] * 60},
        "x0": np.array([0.8, 325, 0.85]),
        "a_space": {"low": np.float32([290]), "high": np.float32([310])},
        "o_space": {"low": np.float32([0.7, 300, 0.8]), "high": np.float32([1, 350, 0.9])},
        "normalise_a": False,
        "normalise_o": False,
        "r_scale": {"Ca": 1e3},
        "constraints": {"T": [327, 321]},
        "cons_type": {"T": ["<=", ">="]},
        "done_on_cons_vio": False,
        "r_penalty": False,
    }


def pmsm(in_dq: bool = True) -> gym.Env:
    """Returns gym-electric-motor's synchronous motor, driven in d and q or by its three phases.

    Its own PI controller has the transform built in, and so needs the phases.
    """
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

    wrappers = [DqToAbcActionProcessor.make("PMSM")] if in_dq else []
    env = gem.make("Cont-CC-PMSM-v0", physical_system_wrappers=wrappers, visualization=[])
    return env.unwrapped


def pmsm_pi(env: gym.Env) -> Any:
    for name in ("block_diagrams", "block_diagrams.block_diagram"):  # These would need Qt.
        sys.modules[f"gem_controllers.{name}"] = Mock()
    from gem_controllers import GemController

    return GemController.make(env, "Cont-CC-PMSM-v0", block_diagram=False, plot_references=False)
