"""A control task's policy: the measured outputs and the setpoints in, the inputs out."""

import copy
from typing import Any

import numpy as np
from torch import nn

from rltrain.controllers.base import Readings
from rltrain.controllers.layout import Spaces
from rltrain.controllers.loop import Loop
from rltrain.controllers.policy import Policy
from rltrain.controllers.service import PHASE, STATUS, TAKING_OVER, Service
from rltrain.spaces.actions import refuse_nan
from rltrain.support.errors import BadInput


class TaskPolicy(Policy):
    def __init__(self, spaces: Spaces, network: nn.Module, settings: dict[str, Any]) -> None:
        super().__init__(spaces, network, settings)
        assert isinstance(spaces.history, Loop)
        self.loop = spaces.history

    @property
    def service(self) -> Service:
        actions = self.actions
        scales = np.array([actions.centre, actions.radius, *actions.float32_bounds()], np.float32)
        return Service(self.loop, *scales)

    @property
    def is_pid(self) -> bool:
        return not self.loop.authority.any()

    def as_pid(self) -> "TaskPolicy":
        """The tuned PID that it corrects."""
        pid = copy.copy(self)
        pid.history = pid.loop = self.loop.without_network()
        pid.reset()
        return pid

    @property
    def status(self) -> Any:
        """0, or 1 while a bad reading makes it hold, or 2 after several. A batch has one a row."""
        if self.state is None:
            return 0
        statuses = self.state[:, STATUS].astype(int)
        return statuses if len(statuses) > 1 else int(statuses[0])

    def reset(self, action: Any = None) -> None:
        """With the `action` that the plant has now, it goes on from there without a bump."""
        self.state: np.ndarray | None = None
        self.taken_over = None if action is None else self._rows(action, "action")
        if self.taken_over is not None and not np.isfinite(self.taken_over).all():
            raise BadInput(f"action is {action}. Give the inputs' present values.")

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if self.state is None:
            self.running = self.service
            self.state = np.zeros((len(readings.flat), self.running.size), np.float32)
            if (applied := self.taken_over if applied is None else applied) is not None:
                self.state[:, PHASE] = TAKING_OVER
        self._refuse_other_rows(len(self.state), readings)
        if applied is not None:
            self.running.action(self.state)[:] = applied
        with np.errstate(invalid="ignore"):
            self.state = self.running.step(self.state, readings.flat, self._correction)
        refuse_nan(actions := self.running.action(self.state))
        return self.actions.clip(actions)

    def _correction(self, memory: np.ndarray) -> np.ndarray:
        return 0 * self.loop.authority if self.is_pid else self.outputs(memory)

    def _read(self, observations: list[Any], remedy: str) -> Readings:
        """A reading that is not finite passes, since it gets a status."""
        names = self.loop.observation_names
        try:
            with np.errstate(over="ignore"):
                flat = np.array(observations, np.float32).reshape(len(observations), len(names))
        except (TypeError, ValueError):
            raise BadInput(f"An observation is the numbers {', '.join(names)}. {remedy}") from None
        return Readings(flat, observations.__getitem__)

    def constant_entries(self) -> dict[str, float]:
        return {}

    def spaces(self) -> list[Any]:
        return [*super().spaces(), self.loop.observation_names, self.loop.input_names]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"loop": self.loop.describe()}
