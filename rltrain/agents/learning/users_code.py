"""Runs an update that holds the user's code: their networks, or their agent's losses."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rltrain.agents.base import Agent
from rltrain.agents.generators import borrowed_torch_generator, global_generator
from rltrain.agents.learning.recordable import why_unsteady
from rltrain.agents.networks.optimizer import Adam
from rltrain.compiler.capture import Effects
from rltrain.compiler.program import Function
from rltrain.compiler.trace import Untraceable, trace
from rltrain.support.boundary import Boundary
from rltrain.support.seeding import derive


class UsersCode:
    def __init__(self, agent: Agent, seed: int, device: torch.device) -> None:
        self.agent, self.seed, self.device = agent, seed, device
        self.generator = global_generator(device)  # what dropout and torch.randn draw from
        self.has_own_layers = agent.network.has_users_class
        self.boundary = Boundary({})
        for name, tensor in self._attributes(Tensor).items():
            setattr(agent, name, tensor.to(device))
        self.fault = why_unsteady(agent, agent.built_in_attributes)

    def why_not_recorded(
        self, updates: list[Function], effects: Callable[[], Effects]
    ) -> str | None:
        """Tries each update, and takes back what that did."""
        before = effects()
        start = before.snapshot()
        try:
            for update in updates:
                trace(update)
        except Untraceable as error:
            return f"{error}, as an `if` on a tensor or a mask does"
        finally:
            before.restore(start)
        return None

    @contextmanager
    def running(self, update: int) -> Iterator[None]:
        """Each update's draws follow from its number, so a resumed run makes the same ones."""
        seed = derive(self.seed, "dropout", update)
        if self.fault:  # it may draw from NumPy's global generator, which a simulator may hold
            self.boundary.seed(seed)
        if self.has_own_layers:  # with dropout or batch statistics, which rltrain's own lack
            self.agent.train()
        try:
            with borrowed_torch_generator(seed, self.device):
                yield
        finally:
            if self.has_own_layers:
                self.agent.eval()
            self.boundary.release()

    def _attributes(self, kinds: Any) -> dict[str, Any]:
        """Those that the user has given the agent."""
        own = vars(self.agent).keys() - self.agent.built_in_attributes
        return {k: v for k, v in vars(self.agent).items() if k in own and isinstance(v, kinds)}

    def tensors(self) -> list[Tensor]:
        return list(self._attributes(Tensor).values())

    def take_tensors(self, state: dict[str, Any]) -> None:
        """From another run's state, for `init_from`. A multiplier belongs with its networks."""
        for name, tensor in self._attributes(Tensor).items():
            if isinstance(theirs := state.get(name), Tensor) and theirs.shape == tensor.shape:
                tensor.detach().copy_(theirs)

    def untrained(self) -> str | None:
        """A message about weights that the user has added and no optimiser moves."""
        trained = [p for m in self.agent.modules() if isinstance(m, Adam) for p in m.trained]
        for optimizer in self._attributes(Optimizer).values():
            trained += [p for group in optimizer.param_groups for p in group["params"]]
        for name, parameter in self.agent.named_parameters():
            if parameter.requires_grad and not any(parameter is other for other in trained):
                return (
                    f"No optimiser trains your agent's {name}. Give it one in build_extras, with "
                    "self.optimizer(), or freeze it with requires_grad_(False)."
                )
        return None

    def state_dict(self) -> dict[str, Any]:
        """The numbers, tensors and optimisers that the user keeps on the agent."""
        plain = self._attributes(bool | int | float | str | Tensor | None)
        return plain | {k: v.state_dict() for k, v in self._attributes(Optimizer).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizers = self._attributes(Optimizer)
        for name, value in copy.deepcopy(state).items():  # its tensors map the checkpoint's file
            if name in optimizers:
                optimizers[name].load_state_dict(value)
            elif not isinstance(value, dict):
                setattr(
                    self.agent, name, value.to(self.device) if isinstance(value, Tensor) else value
                )
