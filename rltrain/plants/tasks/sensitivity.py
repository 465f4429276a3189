"""How a cost depends on a process's inputs: the chain rule, from the last step to the first."""

import numpy as np

from rltrain.plants.models.base import StateModel
from rltrain.plants.tasks.process import Process


class Sensitivity:
    """For the episodes that the process has just played. `d_x` is the cost's derivative by x."""

    def __init__(self, process: Process) -> None:
        model, self.actuators, self.scenario = process.model, process.actuators, process.scenario
        assert isinstance(model, StateModel)
        self.radius = process.actions.radius
        with np.errstate(all="ignore"):
            self.jacobians = model.jacobians(self.actuators.spans, 1e-5 * self.radius)
        self.d_state: np.ndarray = np.zeros(model.x.shape)
        self.d_sent = np.zeros(self.actuators.sent.shape)
        self.d_pivot = np.zeros(self.actuators.pivot.shape)

    def backward(self, t: int, d_outputs: np.ndarray) -> np.ndarray:
        """From the derivative by the outputs after step `t`, to that by its scaled command."""
        actuators, (copies, states) = self.actuators, self.d_state.shape
        d_results = np.concatenate([self.d_state, d_outputs], axis=1)
        d_arguments = np.einsum("cij,cj->ci", self.jacobians[t], d_results)
        self.d_state = d_arguments[:, :states]
        d_drives = d_arguments[:, states:].reshape(copies, -1, len(self.radius)) * self.radius
        d_sent = self.d_sent.reshape(-1)
        for span, (places, mix) in enumerate(
            zip(actuators.places[t], actuators.mix[t], strict=True)
        ):
            d_sent[places] += (1 - mix) * d_drives[:, span]
            d_sent[places - actuators.row] += mix * d_drives[:, span]
        row, gain, follow = actuators.before + t, self.scenario.gain[t], self.scenario.follow[t]
        d_varied = self.d_sent[row] * (np.abs(actuators.sent[row]) < 1)
        d_command = gain * d_varied + follow * self.d_pivot
        self.d_pivot = (1 - gain) * d_varied + (1 - follow) * self.d_pivot
        return d_command

    def shrink(self, factors: np.ndarray) -> None:
        """Scales all that each copy carries back, by a column of factors."""
        for derivative in (self.d_state, self.d_sent, self.d_pivot):
            derivative *= factors
