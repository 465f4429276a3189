"""Imports the user's code by name. Errors in that code keep their traceback."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from types import ModuleType
from typing import Any

from rltrain.support.errors import BadInput, suggest
from rltrain.support.search import folders_for, load

CALLER = "__main__"  # A class that cannot be imported has this module in its name.

# `rltrain.train` was given these classes as objects. The key is the name that they run under.
_given: dict[str, Callable[..., Any]] = {}


def name_of(creator: Callable[..., Any]) -> tuple[str, str]:
    """Returns the module and the name of a class or function, which may not be importable."""
    module = getattr(creator, "__module__", CALLER)
    name = getattr(creator, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not creator:
        module = CALLER
    return module, name if name.isidentifier() and name.isascii() else "unnamed"


@contextmanager
def given(kind: type) -> Iterator[str]:
    """Yields a name under which `locate` finds this very class."""
    path = ".".join(name_of(kind))
    _given[path] = kind
    try:
        yield path
    finally:
        _given.pop(path, None)


def import_module(name: str, key: str) -> ModuleType:
    """Imports a module. `key` is the setting that named it, for messages."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise BadInput(f"{key}: {name!r} is not a module name. For sim/arm.py, write sim.arm.")
    try:
        return load(name, key)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # An import inside the module failed.
            raise
        searched = " or ".join(map(str, folders_for(name, key))) or "the run's folders"
        raise BadInput(
            f"{key}: there is no module {name!r} in {searched}, and none is installed. Put it "
            "there, or add its folder to PYTHONPATH."
        ) from None


def split(path: str) -> tuple[str, str]:
    """Returns the module and the name in `module.Name` or `module:Name`."""
    module_name, _, name = path.replace(":", ".").rpartition(".")
    return module_name, name


def locate(path: str, key: str) -> Callable[..., Any]:
    """Returns the class or function at `module.Name` or `module:Name`."""
    if path in _given:
        return _given[path]
    module_name, name = split(path)
    if not module_name and not name.isidentifier():
        raise BadInput(
            f"{key}: {path!r} names no Python code. Write module:name, as in my_file:PID."
        )
    if not module_name:
        raise BadInput(f"{key}: give {path!r} with its module, as in my_module.{path}.")
    module = import_module(module_name, key)
    found = getattr(module, name, None)
    if found is None and module_name == CALLER:
        raise BadInput(
            f"{key}: {name} was defined in a script or a notebook, so only Python can give it "
            f"again. Pass the class in your call, or move it to a file and name that in {key}."
        )
    if not callable(found):
        raise BadInput(f"{key}: {module_name} has no class {name!r}. {suggest(name, dir(module))}")
    return found


def check_arguments(
    maker: Callable[..., Any], key: str, positional: int, kwargs: Mapping[str, Any]
) -> None:
    """Refuses keyword arguments that `maker` does not take, or lacks."""
    try:
        signature = inspect.signature(maker)
    except ValueError:  # Compiled code may have no signature.
        return
    stand_ins = [None] * positional
    try:
        signature.bind_partial(*stand_ins, **kwargs)  # A misspelt name is reported first.
        signature.bind(*stand_ins, **kwargs)
    except TypeError as error:
        unknown = [name for name in kwargs if name not in signature.parameters]
        hint = suggest(str(unknown[0]), signature.parameters) if unknown else f"Set it in {key}."
        raise BadInput(f"{key}: {getattr(maker, '__name__', maker)}: {error}. {hint}") from None


def instantiate(
    spec: Mapping[str, Any], key: str, *args: Any, maker: Callable[..., Any] | None = None
) -> Any:
    """Calls `spec["_target_"]`, or `maker` in its place, with the other keys as keywords."""
    kwargs = {name: deepcopy(value) for name, value in spec.items() if name != "_target_"}
    maker = maker or locate(spec["_target_"], key)
    check_arguments(maker, key, len(args), kwargs)
    return maker(*args, **kwargs)
