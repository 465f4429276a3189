"""For scripts/task-check: a nonlinear MPC for the reactor, and two plants from other projects."""

import sys
import warnings
from itertools import product
from typing import Any
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
from equations import reactor
from scipy.integrate import odeint

from rltrain.control.simulation import CLEARANCE, LIMIT, MOVE

QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": 0}


class ReactorMPC:
    """It knows the equations, the noise and the cost of examples/reactor.yaml.

    An extended Kalman filter estimates the state and the feed, which is not measured.
    """

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            import casadi
            import do_mpc

        model = do_mpc.model.Model("discrete")
        x, last = model.set_variable("_x", "x", 2), model.set_variable("_x", "last")
        coolant = model.set_variable("_u", "coolant")
        feed, wanted = (model.set_variable("_tvp", name) for name in ("feed", "wanted"))

        def slope(x: Any) -> Any:
            rate = 7.2e10 * casadi.exp(-8750 / x[1]) * x[0]
            heat = 5e4 / 239 * rate + 5e4 / 23900 * (coolant - x[1])
            return casadi.vertcat(1 - x[0] - rate, feed - x[1] + heat)

        for _ in range(8):  # the midpoint rule
            x = x + 0.025 * slope(x + 0.0125 * slope(x))
        model.set_rhs("x", x)
        model.set_rhs("last", coolant)
        error, heat, move = (x[0] - wanted) / 0.03, (x[1] - 324) / 6, (coolant - last) / 20
        # Each absolute value in the cost is a pair of soft constraints: a size, a bound, a price.
        terms = {
            "error": (error, 0, 1),
            "heat": (heat, 0.5 - CLEARANCE, LIMIT),
            "move": (move, 0, MOVE),
        }
        for name, (size, *_) in terms.items():
            model.set_expression(name, size)
        model.setup()
        self.mpc = mpc = do_mpc.controller.MPC(model)
        mpc.set_param(n_horizon=15, t_step=0.2, nlpsol_opts=QUIET)
        mpc.set_objective(lterm=casadi.DM(0), mterm=casadi.DM(0))
        mpc.set_rterm(coolant=0)
        for (name, (_, bound, price)), sign in product(terms.items(), (1, -1)):
            mpc.set_nl_cons(f"{name}{sign}", sign * model.aux[name], bound, True, price)
        mpc.bounds["lower", "_u", "coolant"], mpc.bounds["upper", "_u", "coolant"] = 290, 310
        self.known = mpc.get_tvp_template()
        mpc.set_tvp_fun(lambda _: self.known)
        mpc.setup()

    def reset(self) -> None:
        self.x: Any = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        noise = np.diag([0.0003, 0.05]) ** 2
        if self.x is None:
            self.x, self.p = np.append(obs[:2], 350.0), np.diag([*noise.diagonal(), 1 / 3])
            self.action = np.array([295.0])
            self.mpc.x0, self.mpc.u0 = np.append(self.x[:2], self.action), self.action
            self.mpc.set_initial_guess()
        else:
            ahead = self._following(self.x)
            a = np.array([self._following(self.x + d) - ahead for d in 1e-4 * np.eye(3)]).T / 1e-4
            p = a @ self.p @ a.T + np.diag([0, 0, 0.005])  # the feed's one step, spread over time
            gain = p[:, :2] @ np.linalg.inv(p[:2, :2] + noise)
            self.x, self.p = ahead + gain @ (obs[:2] - ahead[:2]), p - gain @ p[:2]
        self.known["_tvp", :, "feed"], self.known["_tvp", :, "wanted"] = self.x[2], float(obs[2])
        self.action = self.mpc.make_step(np.append(self.x[:2], self.action)).ravel()
        return self.action

    def _following(self, x: np.ndarray) -> np.ndarray:
        u = self.action[0], x[2]
        return np.append(odeint(lambda s, t: reactor(t, s, u, {}), x[:2], [0, 0.2])[1], x[2])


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
    """With its own transform from d and q to the three phases, which its PI has built in."""
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

    wrappers = [DqToAbcActionProcessor.make("PMSM")] if in_dq else []
    env = gem.make("Cont-CC-PMSM-v0", physical_system_wrappers=wrappers, visualization=[])
    return env.unwrapped


def pmsm_pi(env: gym.Env) -> Any:
    for name in ("block_diagrams", "block_diagrams.block_diagram"):  # they would need Qt
        sys.modules[f"gem_controllers.{name}"] = Mock()
    from gem_controllers import GemController

    return GemController.make(env, "Cont-CC-PMSM-v0", block_diagram=False, plot_references=False)
