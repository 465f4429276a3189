"""Turns a network into C statements, by tracing the torch functions that one call of it makes.

So the export knows no algorithm: an actor can be written as C if its functions are listed here.
Each result goes into a working array that no later statement reads, which keeps the stack small.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rltrain.support.errors import BadInput

# Each elementwise function has its C expression here, and the multiplications or divisions in that.
# {0} is an entry of its input, and {1} and {2} are its further arguments. silu limits its exponent
# because -ffast-math has no infinity.
FORMULAS = {
    "relu": ("{0} < 0.0f ? 0.0f : {0}", 0),
    "leaky_relu": ("{0} < 0.0f ? 0.01f * {0} : {0}", 1),
    "elu": ("{0} < 0.0f ? expm1f({0}) : {0}", 0),
    "silu": ("{0} / (1.0f + expf(limit(-{0}, -80.0f, 80.0f)))", 1),
    "gelu": ("0.5f * {0} * (1.0f + erff(0.70710678f * {0}))", 3),
    "tanh": ("tanhf({0})", 0),
    "abs": ("fabsf({0})", 0),
    "add": ("{0} + {1}", 0),
    "sub": ("difference({0}, {1})", 0),
    "div": ("{0} / {1}", 1),
    "clamp": ("limit({0}, {1}, {2})", 0),
}
NO_LIMIT = 3e38  # This is near the largest float32, and stands for a clamp's open side.


class Call(NamedTuple):
    """One call of a torch function."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


class Network:
    """A network as C statements, which read `input` and fill the array that `output` names."""

    def __init__(self, network: nn.Module, size: int) -> None:
        self.constants: dict[str, list[float]] = {}
        self.arrays: dict[str, int] = {}  # Each working array has this size.
        self.statements: list[str] = []
        self.multiplications = 0
        inputs = torch.zeros(1, size)
        with _Tracer() as tracer:
            result = network(inputs)

        last_use = {}
        for index, call in enumerate(tracer.calls):
            for tensor in _tensors(call.args):
                last_use[id(tensor)] = index
        last_use[id(result)] = len(tracer.calls)

        self._homes = {id(inputs): "input"}  # Each tensor that is still needed lies in this array.
        for index, call in enumerate(tracer.calls):
            ending = {id(t) for t in _tensors(call.args) if last_use[id(t)] == index}
            if call.name in FORMULAS:
                self._write_elementwise(call, ending)
            else:
                self._write_other(call)
            for tensor_id in ending:
                self._homes.pop(tensor_id, None)
        self.output = self._homes[id(result)]

    def _write_elementwise(self, call: Call, ending: set[int]) -> None:
        """`ending` holds the ids of the tensors that no later call reads."""
        name, args, kwargs, result = call
        x = args[0]
        if name == "clamp":
            limits = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            args = (x, limits.get("min", -NO_LIMIT), limits.get("max", NO_LIMIT))
        entries = [self._entry(argument) for argument in args]
        may_overwrite = self._home(x) != "input" and (result is x or id(x) in ending)
        y = self._place(result, self._home(x) if may_overwrite else None)
        formula, cost = FORMULAS[name]
        size = result.numel()
        self._add(f"for (i = 0; i < {size}; i++) {y}[i] = {formula.format(*entries)};", cost * size)

    def _write_other(self, call: Call) -> None:
        """Writes a call as calls of the functions in network.c.jinja."""
        name, args, kwargs, result = call
        x = args[0]
        y = self._place(result)
        size = result.numel()
        if name == "linear":
            given = ", ".join(map(self._home, args))
            self._add(f"linear({y}, {given}, {x.numel()}, {size});", x.numel() * size)
        elif name == "layer_norm":
            given = ", ".join(map(self._home, (x, kwargs["weight"], kwargs["bias"])))
            self._add(f"layer_norm({y}, {given}, {literal(kwargs['eps'])}, {size});", 3 * size + 3)
        elif name == "mean":
            self._add(f"{y}[0] = mean({self._home(x)}, {x.numel()});", 1)
        elif name == "getitem":  # An actor indexes only to take a slice of the columns.
            start = result.storage_offset() - x.storage_offset()
            self._add(f"copy({y}, {self._home(x)} + {start}, {size});")
        elif name == "cat":
            start = 0
            for part in x:
                self._add(f"copy({y} + {start}, {self._home(part)}, {part.numel()});")
                start += part.numel()
        else:
            raise BadInput(f"This policy uses {name}, which cannot be written as C. Export ONNX.")

    def _add(self, statement: str, multiplications: int = 0) -> None:
        self.statements.append(statement)
        self.multiplications += multiplications

    def _home(self, tensor: Tensor) -> str:
        """Returns the array that holds a tensor. A tensor that no call has made is a constant."""
        if id(tensor) not in self._homes:
            name = f"weights{len(self.constants)}"
            self.constants[name] = tensor.flatten().tolist()
            self._homes[id(tensor)] = name
        return self._homes[id(tensor)]

    def _entry(self, value: Tensor | float) -> str:
        """Returns the C expression for entry i of a value. A single number serves every entry."""
        if not isinstance(value, Tensor):
            return literal(value)
        index = "i" if value.numel() > 1 else "0"
        return f"{self._home(value)}[{index}]"

    def _place(self, tensor: Tensor, array: str | None = None) -> str:
        """Gives the tensor that working array, or else a free one, and returns the array."""
        if array is None:
            free = [name for name in self.arrays if name not in self._homes.values()]
            array = free[0] if free else f"work{len(self.arrays)}"
        self.arrays[array] = max(self.arrays.get(array, 0), tensor.numel())
        self._homes[id(tensor)] = array
        return array


def literal(value: float) -> str:
    """Returns a C literal with nine digits, which give a float32 back exactly."""
    return f"{value:.8e}f"


class _Tracer(TorchFunctionMode):
    """Keeps each call that returns a tensor. The calls hold the tensors, so no id is used twice."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self.calls.append(Call(function.__name__.strip("_"), args, kwargs, result))
        return result


def _tensors(args: Any) -> list[Tensor]:
    """Returns the tensors in nested lists and tuples."""
    if isinstance(args, list | tuple):
        return [tensor for item in args for tensor in _tensors(item)]
    return [args] if isinstance(args, Tensor) else []
