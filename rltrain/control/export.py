"""Exports a task's controller: the PID, the network's correction and the check of its readings.

ONNX gets `Service.step` of controller.py as it is. C gets a translation, in loop.c.jinja.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from rltrain.agents.xqc import with_norms_folded
from rltrain.control.controller import ACTION, MOST_BAD, STATUS, STEEP, TaskPolicy
from rltrain.export.c_network import Network, literal
from rltrain.export.deployment import WORD, Costs, Deployment, Exported, as_float32
from rltrain.policy.base import Readings
from rltrain.support.arrays import converted

# The check's episodes are short, since a controller that no plant answers may amplify rounding.
CHECKED_STEPS = 24
# The check's readings wander, and its setpoints step, by these shares of their ranges. Both are
# small, since an actuator at its limit would hide a difference.
WANDER = 0.002
SETPOINT_STEP = 0.02


class TaskDeployment(Deployment):
    """The export of a `TaskPolicy`, or of its PID alone."""

    C_TEMPLATES = "control/loop"
    policy: TaskPolicy

    def notes(self, most_entries: int | None = None) -> list[str]:
        law = self.policy.law
        loops = [self._gains_note(j) for j in range(law.action_size)]
        return [
            self.timing_note(),
            f"The observation is {', '.join(law.observation_names)}.",
            *loops,
        ]

    def _gains_note(self, j: int) -> str:
        """Describes the strongest loop of input j as a textbook PID, in the plant's units."""
        law = self.policy.law
        pid = law.pid
        dt = self.policy.dt or 1.0
        radius = self.policy.actions.radius[j]
        k = int(abs(pid.kp[:, j]).argmax())  # The input answers this error most strongly.
        i = int(abs(pid.estimate[:, k]).argmax())  # That error rests mostly on this sensor.
        setpoint = law.sensors + k
        kp = pid.kp[k, j]
        gain = kp * radius / law.width[setpoint]
        integral_time = dt * kp / pid.ki[k, j]
        derivative_time = dt * pid.kd[i, j] / kp / pid.estimate[i, k]
        weight = 1 - pid.kw[k, j] / kp
        note = (
            f"{law.input_names[j]} follows {law.observation_names[setpoint]} with Kp = {gain:.4g}, "
            f"Ti = {integral_time:.4g}, Td = {derivative_time:.4g} and a setpoint weight of "
            f"{weight:.2g}."
        )
        if not self.policy.is_pid:
            note += f" The network corrects it by {law.authority[j] * radius:.3g} at most."
        return note

    def onnx_module(self) -> nn.Module:
        return _InService(self.policy)

    @property
    def state_size(self) -> int:
        return self.policy.service.size

    def state_notes(self) -> list[str]:
        return [f"column {STATUS} is the status, and the action starts at column {ACTION}"]

    def c_network(self) -> Network:
        if self.policy.is_pid:
            return Network(nn.Identity(), self.policy.law.size)
        return super().c_network()

    def c_constants(self, network: Network) -> dict[str, list[float]]:
        law = self.policy.law
        arrays = {
            "reading_centre": law.centre,
            "reading_width": law.width,
            "reading_lowest": law.lowest,
            "reading_highest": law.highest,
            "smoothing": law.pid.smoothing,
            "band": law.pid.band,
            "rest": law.pid.rest,
            "tracking": law.pid.tracking,
            "action_first": law.first,
            "rate": law.rate,
        }
        if not self.policy.is_pid:
            arrays["authority"] = law.authority
        return super().c_constants(network) | {name: a.tolist() for name, a in arrays.items()}

    def c_costs(self, network: Network) -> Costs:
        """Counts the state's struct in loop.h.jinja, and what `advance` uses in loop.c.jinja."""
        law = self.policy.law
        pid = law.pid
        counters = 3  # The struct begins with `rejected`, `bad_readings` and `phase`.
        state = counters + 2 * law.action_size + law.obs_size + law.sensors
        setpoints = law.obs_size - law.sensors
        signals = law.obs_size + 2 * setpoints + 2 * law.action_size
        working = sum(network.arrays.values())
        if not self.policy.is_pid:
            state += law.length * (law.sensors + law.action_size)
            working += law.size
        # The guard counts twice, since it gives both a lower and an upper limit.
        gains = (pid.estimate, pid.kp, pid.ki, pid.kw, pid.ks, pid.kd, pid.guard, pid.guard)
        products = int(sum(map(np.count_nonzero, gains)))
        return Costs(
            constants=WORD * sum(map(len, self.c_constants(network).values())),
            state=WORD * state,
            stack=WORD * (state + signals + working),  # `advance` works on a copy of the state.
            multiplications=products + signals + network.multiplications,
        )

    def c_values(self) -> dict[str, Any]:
        return {"law": self.policy.law, "terms": _terms, "steep": STEEP, "most_bad": MOST_BAD}

    def errors(self, exported: Exported, episodes: int) -> list[np.ndarray]:
        policy = self.policy
        observations = self.made_up_observations(episodes)
        errors = []
        policy.reset()
        for obs, theirs in zip(observations, exported(observations), strict=True):
            ours = policy.act(Readings(obs, obs.__getitem__))
            errors.append(np.abs(theirs - ours) / policy.actions.radius / 2)
        policy.reset()
        return errors

    def made_up_observations(self, episodes: int) -> np.ndarray:
        """Returns readings that wander about the setpoints, and a sensor that fails twice."""
        law = self.policy.law
        moves = np.random.default_rng(0).normal(0, WANDER, (CHECKED_STEPS, episodes, law.obs_size))
        shares = np.cumsum(moves, axis=0)
        shares[CHECKED_STEPS // 2 :, :, law.sensors :] += SETPOINT_STEP
        observations = (law.centre + law.width * shares).astype(np.float32)
        observations[5, :, 0] = np.nan  # The controller holds its action for this one sample.
        observations[10:15, :, 0] = law.highest[0] + law.width[0]  # Here it goes to its safe value.
        return observations


class _InService(nn.Module):
    """Maps an observation and the state of `Service` to the action and the next state."""

    def __init__(self, policy: TaskPolicy) -> None:
        super().__init__()
        self.network = with_norms_folded(policy.network)
        self.service = converted(policy.service, as_float32)

    def forward(self, observation: Tensor, state: Tensor) -> Any:
        next_state = self.service.step(state, observation, self.network)
        return self.service.action(next_state), next_state


def _terms(gains: Iterable[float], array: str = "") -> str:
    """Returns C that adds each gain, times its entry of the array. Gains of zero are left out."""
    text = ""
    for i, gain in enumerate(gains):
        if gain:
            sign = "-" if gain < 0 else "+"
            factor = f" * {array}[{i}]" if array else ""
            text += f" {sign} {literal(abs(gain))}{factor}"
    return text
