"""Finds an environment by its id or its class, and builds it with its time limit and wrappers."""

import copy
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rltrain.envs.pictures import Rendered
from rltrain.envs.wrappers import ActionRepeat, ApiCheck, ChangeWatch, Tap
from rltrain.settings.schema import Env
from rltrain.support import imports
from rltrain.support.errors import BadInput, missing_extra, suggest

# Suites that register their ids on import: the id's start, the modules, the extra.
SUITES = (
    (("dm_control/",), ("dm_control", "shimmy"), "dm-control"),
    (
        ("Fetch", "Hand", "Adroit", "PointMaze", "AntMaze", "Franka"),
        ("gymnasium_robotics",),
        "robotics",
    ),
)


CALLER = "__main__"  # the module in the id of a class that cannot be imported
# The classes and functions that `rltrain.train` was given as objects, by the id they run under.
_given: dict[str, EnvSpec] = {}


def load(env_id: str) -> EnvSpec:
    """The spec, with the code that it names imported."""
    spec = find_spec(env_id)
    with _blaming_input(env_id):
        if isinstance(spec.entry_point, str):
            imports.import_module(spec.entry_point.split(":")[0], "env")
    return spec


def make(spec: EnvSpec, settings: Env, training: bool, **extra_kwargs: Any) -> gym.Env:
    """As `gym.make` builds it, and then with the wrappers of the settings."""
    kwargs = _merged(settings.kwargs, settings.train_kwargs) if training else settings.kwargs
    # In the spec, the kwargs cannot clash with gym.make's own. Each instance may edit its copy.
    bare = copy.copy(spec)
    bare.kwargs, bare.additional_wrappers = spec.kwargs | copy.deepcopy(kwargs) | extra_kwargs, ()
    key = "env.kwargs or env.train_kwargs" if training and settings.train_kwargs else "env.kwargs"
    with _blaming_input(settings.id, kwargs, key):
        creator: Any = spec.entry_point
        if creator is not None:
            creator = load_env_creator(creator) if isinstance(creator, str) else creator
            if settings.pixels:
                with suppress(BadInput):  # one that takes no render_mode may render all the same
                    imports.check_arguments(creator, key, 0, bare.kwargs | {"render_mode": None})
                    bare.kwargs["render_mode"] = "rgb_array"
            imports.check_arguments(creator, key, 0, bare.kwargs)
        # The time limit goes on after ApiCheck, which must see the environment's own results.
        env: Any = gym.make(bare, max_episode_steps=-1, disable_env_checker=True)
    applied = len(env.spec.additional_wrappers) if spec.additional_wrappers and env.spec else 0
    env = ApiCheck(env)
    if limit := settings.max_episode_steps or spec.max_episode_steps:
        env = gym.wrappers.TimeLimit(env, limit)
    for wrapper in spec.additional_wrappers[applied:]:
        env = load_env_creator(wrapper.entry_point)(env=env, **copy.deepcopy(wrapper.kwargs or {}))
    if settings.wrappers:
        tap = Tap(env)
        env = ChangeWatch(_wrapped(tap, settings.wrappers, "env.wrappers"), tap)
    env = _wrapped(env, settings.train_wrappers, "env.train_wrappers") if training else env
    env = ActionRepeat(env, settings.action_repeat) if settings.action_repeat > 1 else env
    return Rendered(env, settings.pixels) if settings.pixels else env


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = (
        k
        for k in base.keys() & changes.keys()
        if isinstance(base[k], dict) and isinstance(changes[k], dict)
    )
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _wrapped(env: gym.Env, wrappers: list[Any], key: str) -> gym.Env:
    for wrapper in wrappers:
        user_class = {"_target_": wrapper} if isinstance(wrapper, str) else wrapper
        env = imports.instantiate(user_class, key, env)
    return env


def find_spec(env_id: str) -> EnvSpec:
    """For a registered id, `module:Id`, or `module:name` of a class or function."""
    module_name, _, name = env_id.rpartition(":")
    if env_id == "none":
        raise BadInput("This run has no environment to play. Name one: env=module:Class, or an id.")
    if env_id in _given:
        return _given[env_id]
    if module_name == CALLER and not hasattr(sys.modules[CALLER], name):
        raise BadInput(
            "This run's environment was given to rltrain.train as an object, so only Python can "
            "give it again. To resume, repeat that call with out= the run's folder. To score, call "
            "rltrain.evaluate(folder, env=...), or add env=module:Class to rltrain eval."
        )
    module = imports.import_module(module_name, "env") if module_name else None
    if name in gym.registry:
        return gym.registry[name]
    if callable(creator := getattr(module, name, None)):
        return EnvSpec("Unregistered", creator)
    _import_suite(name)
    if name in gym.registry:
        return gym.registry[name]
    own = [key for key, value in vars(module).items() if callable(value)] if module else []
    raise BadInput(
        f"Unknown environment {name}. {suggest(name, [*gym.registry, *own])}\n"
        "For your own, name its module and its class: env=my_module:MyPlant."
    )


@contextmanager
def given(creator: Callable[..., gym.Env]) -> Iterator[str]:
    """Yields an id for a class or function. It works elsewhere only if that can be imported."""
    if not callable(creator):
        raise BadInput(
            f"env= is {creator!r}. Give a class or a function that makes the environment, since "
            "evaluation needs a second one. An id goes among the overrides: 'env=Pendulum-v1'."
        )
    module, name = getattr(creator, "__module__", CALLER), getattr(creator, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not creator:
        module = CALLER
    env_id = f"{module}:{name if name.isidentifier() and name.isascii() else 'unnamed'}"
    _given[env_id] = EnvSpec("Unregistered", creator)
    try:
        yield env_id
    finally:
        _given.pop(env_id, None)


def _import_suite(name: str) -> None:
    for starts, modules, extra in SUITES:
        if name.lower().startswith(tuple(start.lower() for start in starts)):
            try:
                for module in modules:
                    importlib.import_module(module)
            except ModuleNotFoundError:
                raise missing_extra(name, extra) from None


@contextmanager
def _blaming_input(env_id: str, kwargs: Iterable[str] = (), key: str = "") -> Iterator[None]:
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
