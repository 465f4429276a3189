"""A task's controller whose step is compiled twice: forwards, and backwards for its gradient."""

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.compiler.capture import Backend, Effects, capture
from rltrain.compiler.program import Function
from rltrain.controllers.base import Readings
from rltrain.controllers.loop import Loop
from rltrain.spaces.actions import Actions
from rltrain.support.arrays import converted


class CompiledLoop:
    """It keeps the memory of every step. `d_x` is a cost's derivative by x."""

    def __init__(self, loop: Loop, network: nn.Module, actions: Actions, copies: int) -> None:
        self.loop, self.network, self.actions = loop, network, actions
        self.in_torch: Loop = converted(loop, torch.from_numpy)
        # A recording works on fixed tensors. These arrays are the same memory.
        sizes = loop.size, loop.size, loop.obs_size, loop.obs_size
        self.tensors = [torch.zeros(copies, size) for size in sizes]
        self.memory, self.d_memory, self.obs, self.d_obs = (t.numpy() for t in self.tensors)
        self.forwards: Function = self._forwards
        self.backwards: Function = self._backwards

    def compile(self, backend: Backend, gradient: Tensor) -> None:
        """`gradient` is where that of the network's weights is summed."""
        rng = np.random.default_rng(0)  # each recording is checked on these numbers
        self.obs[:] = self.loop.centre + self.loop.width * rng.normal(0, 0.01, self.obs.shape)
        self.memory[:] = self.loop.start(self.obs)
        self.d_memory[:] = rng.normal(size=self.d_memory.shape)
        effects = Effects(nn.Module(), [*self.tensors, gradient], [])
        self.forwards, self.backwards = (
            capture(function, effects, backend, False)
            for function in (self._forwards, self._backwards)
        )

    def _step(self, memory: Tensor, obs: Tensor) -> Tensor:
        memory = self.in_torch.sense(memory, obs)
        return self.in_torch.act(memory, self.network(memory))

    @torch.no_grad()
    def _forwards(self) -> None:
        memory, _, obs, _ = self.tensors
        memory.copy_(self._step(memory, obs))

    def _backwards(self) -> None:
        memory, d_memory, obs, d_obs = self.tensors
        memory, obs = memory.detach().requires_grad_(), obs.detach().requires_grad_()
        (self._step(memory, obs) * d_memory).sum().backward()
        assert memory.grad is not None and obs.grad is not None
        d_memory.copy_(memory.grad)
        d_obs.copy_(obs.grad)

    def reset(self) -> None:
        self.past: list[tuple[np.ndarray, np.ndarray]] = []
        self.d_memory[:] = 0

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if not self.past:
            self.memory[:] = self.loop.start(readings.flat)
        self.past.append((self.memory.copy(), readings.flat))
        self.obs[:] = readings.flat
        self.forwards()
        return self.actions.centre + self.actions.radius * self.loop.last_command(self.memory)

    def backward(self, t: int, d_command: np.ndarray) -> np.ndarray:
        """Adds step `t`'s share to the weights' gradient. Returns the derivative by readings."""
        self.memory[:], self.obs[:] = self.past[t]
        self.loop.last_command(self.d_memory)[:] += d_command
        self.backwards()
        return self.d_obs[:, : self.loop.sensors]

    def shrink(self, factors: np.ndarray) -> None:
        self.d_memory *= factors
