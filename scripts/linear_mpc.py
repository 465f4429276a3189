"""A linear MPC for scripts/task-check, which minimises a task's own cost as a linear programme.

It has the exact model, the plant's true state, and the disturbance as soon as any reading shows it.
The task has one input, one output and one disturbance.
"""

import numpy as np
from scipy.optimize import linprog

from rltrain.control.simulation import ClosedLoop
from rltrain.policy.base import Readings

HORIZON = 30


class LinearMpc:
    def __init__(self, loop: ClosedLoop) -> None:
        self.simulation = loop.simulation
        self.delay = int(self.simulation.actuators.delays.max())

    def reset(self) -> None:
        self.sent = [self.simulation.actuators.start[0]] * (self.delay + 1)

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        simulation = self.simulation
        cost = simulation.cost
        free, forced = self._predictions()
        n = HORIZON
        eye = np.eye(n)
        zero = 0 * eye
        moves = eye - np.eye(n, k=-1)
        last = eye[0] * self.sent[-1]
        # The unknowns are the commands, and bounds on their moves, the errors and the excess.
        rows = [
            [moves, -eye, zero, zero],
            [-moves, -eye, zero, zero],
            [forced, zero, zero, -eye],
            [-forced, zero, zero, -eye],
        ]
        bounds = [last, -last, cost.high - free, free - cost.low]
        if cost.tracked:
            wanted = (simulation.setpoints[simulation.t, 0] - cost.centre) / cost.width
            rows += [[forced, zero, -eye, zero], [-forced, zero, -eye, zero]]
            bounds += [wanted - free, free - wanted]
        prices = [cost.prices[0], cost.move_weights[0], cost.weights.sum(), cost.limit_weight]
        ranges = [(-1, 1)] * n + [(0, None)] * 3 * n
        plan = linprog(np.repeat(prices, n), np.block(rows), np.concatenate(bounds), bounds=ranges)
        self.sent.append(plan.x[0])
        return simulation.actions.scale(plan.x[None, :1])

    def _predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scaled outputs after the dead time for commands of 0, and their slopes."""
        simulation = self.simulation
        model = simulation.model
        t = simulation.t if simulation.fed_forward else max(simulation.t - 1, 0)
        waiting = self.sent[len(self.sent) - self.delay :]
        plans = np.hstack([np.tile(waiting, (2, 1)), np.zeros((2, HORIZON))])
        plans[1, self.delay] = 1
        x = model.x.repeat(2, axis=0)
        constants = model.constants.repeat(2, axis=0)
        disturbance = simulation.scenario.disturbances[t].repeat(2, axis=0)
        outputs = []
        for commands in plans.T:
            drive = np.hstack([simulation.actions.scale(commands[:, None]), disturbance])
            x, y = model.sample(0.0, [simulation.task.dt], x, drive[None], constants)
            outputs.append((y[:, 0] - simulation.cost.centre) / simulation.cost.width)
        free, pulsed = np.array(outputs[self.delay :]).T
        lags = np.subtract.outer(np.arange(HORIZON), np.arange(HORIZON))
        return free, np.where(lags >= 0, (pulsed - free)[lags], 0)
