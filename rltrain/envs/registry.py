"""Finds an environment by its id, or by its class or function."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rltrain.support import imports
from rltrain.support.errors import BadInput, missing_extra, suggest
from rltrain.support.imports import CALLER


class Suite(NamedTuple):
    """A package of environments that registers its ids only when it is imported."""

    prefixes: tuple[str, ...]  # Its ids start with one of these, in lower case.
    modules: tuple[str, ...]
    extra: str  # This extra of rltrain installs it.


SUITES = (
    Suite(prefixes=("dm_control/",), modules=("dm_control", "shimmy"), extra="dm-control"),
    Suite(
        prefixes=("fetch", "hand", "adroit", "pointmaze", "antmaze", "franka"),
        modules=("gymnasium_robotics",),
        extra="robotics",
    ),
)

# `rltrain.train` was given these classes and functions as objects. The key is the id they run as.
_given: dict[str, EnvSpec] = {}


def load(env_id: str) -> EnvSpec:
    """Returns the spec, after importing the code that it names."""
    spec = find_spec(env_id)
    with blaming_input(env_id):
        if isinstance(spec.entry_point, str):
            imports.import_module(spec.entry_point.split(":")[0], "env")
    return spec


def find_spec(env_id: str) -> EnvSpec:
    """Returns the spec of a registered id, `module:Id`, or `module:name` of a class or function."""
    module_name, _, name = env_id.rpartition(":")
    if env_id == "none":
        raise BadInput("This run has no environment. Name one: env=module:Class, or an id.")
    if env_id in _given:
        return _given[env_id]
    if module_name == CALLER and not hasattr(sys.modules[CALLER], name):
        raise BadInput(
            "This run's environment was given to rltrain.train as an object, so only Python can "
            "give it again. To resume, repeat that call with out= set to the run folder. To "
            "evaluate, call rltrain.evaluate(folder, env=...), or add env=module:Class to rltrain "
            "eval."
        )
    module = imports.import_module(module_name, "env") if module_name else None
    if name in gym.registry:
        return gym.registry[name]
    creator = getattr(module, name, None)
    if callable(creator):
        return EnvSpec("Unregistered", creator)
    _import_suite(name)
    if name in gym.registry:
        return gym.registry[name]
    own = [key for key, value in vars(module).items() if callable(value)] if module else []
    raise BadInput(
        f"Unknown environment {name}. {suggest(name, [*gym.registry, *own])}\nFor your own, name "
        "its module and its class: env=my_module:MyEnv."
    )


@contextmanager
def given(creator: Callable[..., gym.Env]) -> Iterator[str]:
    """Yields an id for a class or function. Other programs know it only if it is importable."""
    if not callable(creator):
        raise BadInput(
            f"env= is {creator!r}. Give an id, or a class or a function that makes the "
            "environment, since evaluation needs a second one."
        )
    env_id = ":".join(imports.name_of(creator))
    _given[env_id] = EnvSpec("Unregistered", creator)
    try:
        yield env_id
    finally:
        _given.pop(env_id, None)


def _import_suite(name: str) -> None:
    for suite in SUITES:
        if name.lower().startswith(suite.prefixes):
            try:
                for module in suite.modules:
                    importlib.import_module(module)
            except ModuleNotFoundError:
                raise missing_extra(name, suite.extra) from None


@contextmanager
def blaming_input(env_id: str, kwargs: Iterable[str] = (), key: str = "") -> Iterator[None]:
    """Raises BadInput for those of Gymnasium's errors that are not faults in the user's code."""
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        for extra in ("mujoco", "box2d"):
            if extra in str(error).lower():
                raise missing_extra(env_id, extra) from None
        raise BadInput(f"{env_id}: {error}") from None
    except (ImportError, TypeError) as error:
        text = str(error)
        if "gymnasium.Env" in text:
            raise BadInput(f"{env_id}: {text}") from None
        if isinstance(error, ImportError) and "gymnasium-robotics" in text:
            raise BadInput(f"{env_id} is no longer in Gymnasium. Use its v5.") from None
        # An environment that takes **kwargs hands unknown ones to its base class.
        for name in kwargs:
            if f"unexpected keyword argument '{name}'" in text:
                raise BadInput(f"{key}: {env_id} takes no {name!r}. Remove it.") from None
        raise
