"""Runs an update that holds the user's code, and decides whether that code can be compiled.

A compiled graph repeats torch's operators without the Python around them. That is right only if
the Python would do the same at every update. Trying it a few times cannot show this, as a counter
may matter only after a million updates. So `why_unsteady` reads the bytecode that an update can
reach, and accepts it only if it assigns to nothing that lasts and uses nothing but torch, math and
constants. It refuses what it does not know. The tracer finds branches on tensors.
"""

import builtins
import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rltrain.agents.base import Agent, borrowed_torch_generator, global_generator
from rltrain.agents.custom import refuse_unused, users_classes
from rltrain.agents.networks import ROWS
from rltrain.agents.optimizer import Adam
from rltrain.compiler.capture import Effects
from rltrain.compiler.program import Function
from rltrain.compiler.trace import Untraceable, trace
from rltrain.envs.isolation import Boundary
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput

TRUSTED = ("torch", "rltrain", "math", "dataclasses", "operator", "_operator", "typing")
PURE_BUILTINS = """abs all any bool dict divmod enumerate float int isinstance len list map max min
    pow range reversed round slice sorted str sum super tuple type zip""".split()  # noqa: SIM905
CONSTANTS = bool | int | float | str | bytes | None | range | slice | Enum
TORCH_VALUES = Tensor | torch.dtype | torch.device | torch.Generator
HOST_READS = ("item", "numpy", "tolist")
ASSIGNMENTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
NOT_IN_AN_UPDATE = ("__init__", "build", "build_extras")
TRIAL_CALLS = 8  # A network is tried for a memory of up to this many calls.
HAS_MEMORY = (
    "{} gives different outputs for the same input, so it keeps a state or treats a batch as a "
    "sequence. The replay buffer shuffles transitions, and nothing resets a state between "
    "episodes. Make forward() depend on each observation alone, and set env.history=N for a memory."
)


class UsersCode:
    """What an agent with the user's networks or losses needs around each update."""

    def __init__(self, agent: Agent, seed: int, device: torch.device) -> None:
        self.agent = agent
        self.seed = seed
        self.device = device
        self.generator = global_generator(device)  # Dropout and torch.randn draw from this.
        self.has_own_layers = agent.network.has_users_class
        self.boundary = Boundary({})
        for name, tensor in self._attributes(Tensor).items():
            setattr(agent, name, tensor.to(device))
        self.fault = why_unsteady(agent, agent.built_in_attributes)

    def why_not_recorded(
        self, updates: list[Function], effects: Callable[[], Effects]
    ) -> str | None:
        """Tries to trace each update, undoes its effects, and returns why tracing failed."""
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
        if self.fault:  # The code may draw from NumPy's generator, which a simulator may hold.
            self.boundary.seed(seed)
        if self.has_own_layers:  # They may have dropout or batch statistics.
            self.agent.train()
        try:
            with borrowed_torch_generator(seed, self.device):
                yield
        finally:
            if self.has_own_layers:
                self.agent.eval()
            self.boundary.release()

    def _attributes(self, kinds: Any) -> dict[str, Any]:
        """Returns the attributes of these kinds that the user has given the agent."""
        own = vars(self.agent).keys() - self.agent.built_in_attributes
        return {k: v for k, v in vars(self.agent).items() if k in own and isinstance(v, kinds)}

    def tensors(self) -> list[Tensor]:
        return list(self._attributes(Tensor).values())

    def take_tensors(self, state: dict[str, Any]) -> None:
        """Copies another run's tensors for `init_from`: a multiplier belongs with its networks."""
        for name, tensor in self._attributes(Tensor).items():
            theirs = state.get(name)
            if isinstance(theirs, Tensor) and theirs.shape == tensor.shape:
                tensor.detach().copy_(theirs)

    def refuse_faults(self) -> None:
        """Refuses code that would have no effect, or that would silently train wrongly."""
        agent = self.agent
        if agent.algo._target_:
            refuse_unused(agent)
        self._refuse_untrained()
        if agent.network.actor:  # The actor learns from batches, and acts on single rows.
            for rows in (ROWS, 1):
                self._refuse_memory("network.actor", agent.behaviour(), rows, agent.obs_size)
        if agent.network.critic:
            sizes = agent.obs_size, agent.action_size
            self._refuse_memory("network.critic", agent.value, ROWS, *sizes)

    @torch.no_grad()
    def _refuse_memory(
        self, key: str, network: Callable[..., Tensor], rows: int, *sizes: int
    ) -> None:
        """Gives a network the same inputs in two orders, both of the calls and of some rows."""

        def last_rows(inputs: Tensor) -> Tensor:
            with self.running(0):  # Every call then draws the same random numbers.
                self.agent.eval()
                return network(*inputs.split(sizes, dim=1))[half:].clone()

        half = rows // 2
        generator = torch.Generator().manual_seed(0)
        trials = torch.randn(TRIAL_CALLS, rows, sum(sizes), generator=generator).to(self.device)
        reordered = torch.cat([trials[:, :half].flip(1), trials[:, half:]], dim=1).flip(0)
        # A layer that starts at zero would hide all that lies before it.
        zeros = [weights for weights in self.agent.parameters() if not weights.any()]
        for weights in zeros:
            weights.copy_(0.1 * torch.rand(weights.shape, generator=generator))
        first = torch.stack([last_rows(inputs) for inputs in trials])
        second = torch.stack([last_rows(inputs) for inputs in reordered]).flip(0)
        for weights in zeros:
            weights.zero_()
        if not torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True):
            raise BadInput(HAS_MEMORY.format(key))

    def _refuse_untrained(self) -> None:
        """Refuses weights that the user has added and no optimiser moves."""
        trained = [p for m in self.agent.modules() if isinstance(m, Adam) for p in m.trained]
        for optimizer in self._attributes(Optimizer).values():
            trained += [p for group in optimizer.param_groups for p in group["params"]]
        for name, parameter in self.agent.named_parameters():
            if parameter.requires_grad and not any(parameter is other for other in trained):
                raise BadInput(
                    f"No optimiser trains your agent's {name}. Give it one in build_extras, with "
                    "self.optimizer(), or freeze it with requires_grad_(False)."
                )

    def state_dict(self) -> dict[str, Any]:
        """Returns the numbers, tensors and optimisers that the user keeps on the agent."""
        plain = self._attributes(bool | int | float | str | Tensor | None)
        return plain | {k: v.state_dict() for k, v in self._attributes(Optimizer).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizers = self._attributes(Optimizer)
        for name, value in copy.deepcopy(state).items():  # Its tensors map the checkpoint's file.
            if name in optimizers:
                optimizers[name].load_state_dict(value)
            elif not isinstance(value, dict):
                setattr(
                    self.agent, name, value.to(self.device) if isinstance(value, Tensor) else value
                )


def why_unsteady(agent: nn.Module, built_in: frozenset[str]) -> str | None:
    """Returns the first reason not to compile. `built_in` are rltrain's own attributes."""
    for module in agent.modules():
        known = built_in if module is agent else vars(nn.Module())
        classes = users_classes(type(module))
        inherited = {
            name for base in type(module).__mro__ if base not in classes for name in vars(base)
        }
        members: dict[str, list[Any]] = {}
        for home in [*classes, module] if classes else []:
            for name, value in vars(home).items():
                if home is not module or name not in known:
                    members.setdefault(name, []).append(value)
        reader = _Reader(members, set(agent.modules()))
        for name in sorted(members.keys() & inherited - {*NOT_IN_AN_UPDATE}):
            methods = tuple(m for m in members[name] if isinstance(m, FunctionType | property))
            reason = next(reader.value(methods, name, name), None)
            if reason:
                return reason
    return None


class _Reader:
    """Walks the user's values and code. Each method yields the reasons not to compile."""

    def __init__(self, members: dict[str, list[Any]], modules: set[nn.Module]) -> None:
        """`members` are the attributes that the user has given an object and its classes."""
        self.members = members
        self.modules = modules
        self.seen: dict[int, Any] = {}

    def value(self, value: Any, name: str, place: str) -> Iterator[str]:
        if isinstance(value, CONSTANTS | TORCH_VALUES) or self.seen.get(id(value), self) is value:
            return
        self.seen[id(value)] = value
        if isinstance(value, nn.Module):
            if any(users_classes(type(m)) and m not in self.modules for m in value.modules()):
                yield f"{place} uses {name}, a network that is not part of the agent"
        elif isinstance(value, tuple | frozenset):
            for item in value:
                yield from self.value(item, name, place)
        elif isinstance(value, property):
            yield from self.value(value.fget, name, place)
        elif isinstance(value, staticmethod | classmethod):
            yield from self.value(value.__func__, name, place)
        elif isinstance(value, FunctionType) and _is_trusted(value.__globals__.get("__name__")):
            yield from self.value(getattr(value, "__wrapped__", None), name, place)  # a decorator
        elif isinstance(value, FunctionType):
            yield from self.function(value, place)
        elif not _is_known(value):
            yield f"{place} uses {name}, which may differ from one update to the next"

    def function(self, function: FunctionType, place: str) -> Iterator[str]:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        scope = vars(builtins) | function.__globals__
        outer = {name: cell.cell_contents for name, cell in cells.items() if name != "__class__"}
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield from self.value(default, "a default argument", function.__qualname__)
        yield from self.code(code, scope, outer)

    def code(self, code: CodeType, scope: dict[str, Any], outer: dict[str, Any]) -> Iterator[str]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            kind = step.opname
            name = step.argval
            line = step.positions.lineno if step.positions else code.co_firstlineno
            place = f"line {line} of {code.co_qualname}"
            if kind in ASSIGNMENTS or (kind == "STORE_DEREF" and name in outer):
                yield f"{place} assigns to {name}"
            elif kind == "IMPORT_NAME" and not _is_trusted(name):
                yield f"{place} imports {name}"
            elif kind in ATTRIBUTES and name in HOST_READS:
                yield f"{place} reads a tensor with {name}()"
            elif kind in ATTRIBUTES and name == "__dict__":
                yield f"{place} uses __dict__"
            elif kind in ATTRIBUTES:  # Any object counts, since another name may stand for self.
                for member in self.members.get(name, ()):
                    yield from self.value(member, f"self.{name}", place)
            elif kind == "LOAD_GLOBAL" or (kind == "LOAD_DEREF" and name in outer):
                value = (scope if kind == "LOAD_GLOBAL" else outer).get(name)
                for following in steps[index + 1 :]:  # np.pi is a constant, and np.random is not.
                    if following.opname not in ATTRIBUTES or not _is_namespace(value):
                        break
                    name = f"{name}.{following.argval}"
                    value = getattr(value, following.argval, None)
                yield from self.value(value, name, place)
            elif isinstance(
                name, CodeType
            ):  # This is a lambda, a comprehension or an inner function.
                yield from self.code(name, scope, outer)


def _is_namespace(value: Any) -> bool:
    return isinstance(value, ModuleType | type)


def _is_trusted(module: str | None) -> bool:
    return str(module).partition(".")[0] in TRUSTED


def _is_known(value: Any) -> bool:
    """Says whether the value is a trusted library's module, class or function."""
    if isinstance(value, ModuleType):
        return _is_trusted(value.__name__)
    if any(value is getattr(builtins, name) for name in PURE_BUILTINS):
        return True
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    if not (inspect.isroutine(value) or isinstance(value, type)):
        return False  # Any other object may hold state, as torch's optimisers do.
    return _is_trusted(getattr(getattr(value, "__objclass__", value), "__module__", None))
