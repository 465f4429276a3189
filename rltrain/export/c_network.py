"""Turns a network into C statements by watching the torch functions that one call of it makes.

So the export knows no algorithm: an actor can be written as C if its functions are listed here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rltrain.support.errors import BadInput

# For each function that works entry by entry: its C expression, and the multiplications in that.
# {0} is its input's entry, and {1} and {2} are its further arguments.
FORMULAS = {
    "relu": ("{0} < 0.0f ? 0.0f : {0}", 0),
    "leaky_relu": ("{0} < 0.0f ? 0.01f * {0} : {0}", 1),
    "elu": ("{0} < 0.0f ? expm1f({0}) : {0}", 0),
    "silu": ("{0} / (1.0f + expf(limit(-{0}, -80.0f, 80.0f)))", 1),  # -ffast-math has no infinity
    "gelu": ("0.5f * {0} * (1.0f + erff(0.70710678f * {0}))", 3),
    "tanh": ("tanhf({0})", 0),
    "abs": ("fabsf({0})", 0),
    "add": ("{0} + {1}", 0),
    "sub": ("difference({0}, {1})", 0),
    "div": ("{0} / {1}", 1),
    "clamp": ("limit({0}, {1}, {2})", 0),
}


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


def literal(value: float) -> str:
    """Nine digits give a float32 back exactly."""
    return f"{value:.8e}f"


class Network:
    """Its statements read `input` and leave the result in the array that `output` names."""

    def __init__(self, network: nn.Module, size: int) -> None:
        self.constants: dict[str, list[float]] = {}
        self.arrays: dict[str, int] = {}  # the size of each working array
        self.statements: list[str] = []
        self.multiplications = 0
        inputs = torch.zeros(1, size)
        with _Watcher() as watcher:
            result = network(inputs)
        self._homes = {id(inputs): "input"}  # where each live tensor lies
        last_use = {id(t): i for i, call in enumerate(watcher.calls) for t in _tensors(call.args)}
        last_use[id(result)] = len(watcher.calls)
        for index, call in enumerate(watcher.calls):
            ending = [t for t in _tensors(call.args) if last_use[id(t)] == index]
            self._write(call, ending)
            for tensor in ending:
                self._homes.pop(id(tensor), None)
        self.output = self._homes[id(result)]

    def _write(self, call: Call, ending: list[Tensor]) -> None:
        """`ending` are the tensors that no later call reads."""
        name, args, kwargs, result = call
        x, size = args[0], result.numel()
        if name in FORMULAS:
            if name == "clamp":
                limits = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
                args = x, limits.get("min", -3e38), limits.get("max", 3e38)
            entries = [self._entry(argument) for argument in args]
            may_overwrite = self._at(x) != "input" and (result is x or any(t is x for t in ending))
            y = self._place(result, self._at(x) if may_overwrite else None)
            formula, cost = FORMULAS[name]
            self._add(
                f"for (i = 0; i < {size}; i++) {y}[i] = {formula.format(*entries)};", cost * size
            )
        elif name == "linear":
            given = ", ".join(map(self._at, args))
            self._add(
                f"linear({self._place(result)}, {given}, {x.numel()}, {size});", x.numel() * size
            )
        elif name == "layer_norm":
            given = ", ".join(map(self._at, (x, kwargs["weight"], kwargs["bias"])))
            eps = literal(kwargs["eps"])
            self._add(f"layer_norm({self._place(result)}, {given}, {eps}, {size});", 3 * size + 3)
        elif name == "mean":
            self._add(f"{self._place(result)}[0] = mean({self._at(x)}, {x.numel()});", 1)
        elif name == "getitem":  # a slice of the columns
            start = result.storage_offset() - x.storage_offset()
            self._add(f"copy({self._place(result)}, {self._at(x)} + {start}, {size});")
        elif name == "cat":
            y, start = self._place(result), 0
            for part in x:
                self._add(f"copy({y} + {start}, {self._at(part)}, {part.numel()});")
                start += part.numel()
        else:
            raise BadInput(f"This policy uses {name}, which cannot be written as C. Export ONNX.")

    def _add(self, statement: str, multiplications: int = 0) -> None:
        self.statements.append(statement)
        self.multiplications += multiplications

    def _at(self, tensor: Tensor) -> str:
        """The array that holds it. A tensor that no call has made is a weight."""
        if id(tensor) not in self._homes:
            self._homes[id(tensor)] = name = f"weights{len(self.constants)}"
            self.constants[name] = tensor.flatten().tolist()
        return self._homes[id(tensor)]

    def _entry(self, value: Tensor | float) -> str:
        if isinstance(value, Tensor):
            return f"{self._at(value)}[{'i' if value.numel() > 1 else 0}]"
        return literal(value)

    def _place(self, tensor: Tensor, array: str | None = None) -> str:
        """Gives the tensor that array, or one that is free."""
        free = (name for name in self.arrays if name not in self._homes.values())
        array = array or next(free, f"work{len(self.arrays)}")
        self.arrays[array] = max(self.arrays.get(array, 0), tensor.numel())
        self._homes[id(tensor)] = array
        return array


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []  # they hold the tensors, so that no id is used twice

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.calls.append(Call(function.__name__.strip("_"), args, kwargs or {}, result))
        return result


def _tensors(args: Any) -> list[Tensor]:
    if isinstance(args, list | tuple):
        return [tensor for item in args for tensor in _tensors(item)]
    return [args] if isinstance(args, Tensor) else []
