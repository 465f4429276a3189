"""A run may come from anyone, so the code that its config.yaml names is checked before it runs.

A name passes if it is a registered id, a subclass of what its key expects, or in the user's own
files. Anything else must be named on the command line.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import gymnasium as gym

from rltrain.config.names import code_names
from rltrain.config.problems import Problem, problem_of
from rltrain.config.schema import Settings
from rltrain.envs.simulator import import_simulator
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.provenance import own_file
from rltrain.support import imports
from rltrain.support.errors import BadInput
from rltrain.support.terminal import command


class Expected(NamedTuple):
    """What a key that names code may name, and how the user vouches for anything else."""

    bases: tuple[str, ...]  # A subclass of one of these passes.
    argument: str  # The name goes into this template of an argument.


ENVS = ("gymnasium:Env", "gymnasium.vector:VectorEnv")
WRAPPERS = ("gymnasium:Wrapper", "gymnasium.vector:VectorWrapper")
EXPECTED = {
    "env": Expected(ENVS, "env={}"),
    "env.plant": Expected(("gymnasium:Env",), "env.plant={}"),
    "env.output": Expected((), "env.output={}"),
    "env.wrappers": Expected(WRAPPERS, "env.wrappers=[{}]"),
    "env.train_wrappers": Expected(WRAPPERS, "env.train_wrappers=[{}]"),
    "network.actor": Expected(("torch.nn:Module",), "network.actor._target_={}"),
    "network.critic": Expected(("torch.nn:Module",), "network.critic._target_={}"),
    "algo._target_": Expected(("rltrain.agents.base:Agent",), "algo._target_={}"),
    "eval.baseline": Expected((), "eval.baseline={}"),
}
PLAYED = ("env", "env.plant", "env.output", "env.wrappers")  # Playing an episode runs this code.
MAY_BE_IDS = ("env", "env.plant")  # These may name a registered id, as in module:Id-v0.


def check(
    folder: RunFolder,
    settings: Settings,
    arguments: Sequence[str],
    keys: Sequence[str] = (*EXPECTED,),
) -> None:
    """Raises if one of the `keys`, whose code the command will run, names untrusted code."""
    typed = {argument.lstrip("+").partition("=")[0] for argument in arguments}
    if "env" in typed:  # The task file that the user typed names these.
        typed |= {"env.plant", "env.output"}
    if "env.plant" in keys:
        _check_places(problem_of(settings.env), folder, "env.plant" in typed)
    for key in keys:
        if typed & {key, f"{key}._target_", f"{key}.id"}:
            continue
        for name in code_names(settings)[key]:
            if not _is_expected(name, key, folder):
                raise BadInput(
                    f"{folder.config} would run {name} as its {key}, and that is neither a class "
                    "of the kind expected nor in your own files. If you trust it, name it yourself "
                    f"by adding:\n{command(EXPECTED[key].argument.format(name))}"
                )


def check_playing(
    folder: RunFolder, settings: Settings, arguments: Sequence[str], policy_file: Path
) -> None:
    """Checks the code that a command runs to play this policy in the run's environment."""
    check(folder, settings, arguments, (*PLAYED, *actor_key(policy_file)))


def _check_places(problem: Problem, folder: RunFolder, is_typed: bool) -> None:
    """Refuses binaries and modules inside the run's folder, then makes the others importable."""
    places = [*problem.module_folders(), *problem.binaries()]
    if not is_typed and any(p.resolve().is_relative_to(folder.path.resolve()) for p in places):
        raise BadInput(
            f"{folder.config} would run a plant that lies in the run's own folder. If you trust "
            f"it, name it yourself by adding:\n{command(f'env.plant={problem.env.plant}')}"
        )
    for path in problem.module_folders():
        imports.search(path)


def actor_key(policy_file: Path) -> tuple[str, ...]:
    """Returns the key of the user's actor class, if this policy has one."""
    network = tensor_file.load(policy_file, "policy")["settings"]["network"]
    return ("network.actor",) if network["actor"] else ()


def _is_expected(name: str, key: str, folder: RunFolder) -> bool:
    module_name, attribute = name.rsplit(":", 1) if key in MAY_BE_IDS else imports.split(name)
    if not (module_name and _may_import(module_name, folder)):
        return False
    if key == "env":  # A simulator may set the process's modes on import, and must keep them.
        module = import_simulator(module_name)
    else:
        module = imports.import_module(module_name, key)
    found = getattr(module, attribute, None)
    if found is None or (key in MAY_BE_IDS and attribute in gym.registry):
        return True  # It is an id, or a missing name that will be reported when it is used.
    while isinstance(found, partial):
        found = found.func
    bases = tuple(resolve_name(base) for base in EXPECTED[key].bases)
    if isinstance(found, type) and issubclass(found, bases):
        return True
    # A linear system of python-control or SciPy is data, and runs none of its author's code.
    if key == "env.plant" and type(found).__module__.startswith(("control.", "scipy.signal.")):
        return True
    # Where it is defined counts, since the user's module also holds all that it has imported.
    home = getattr(found, "__module__", None) or ""
    return home == "__main__" or own_file(home) is not None


def _may_import(module: str, folder: RunFolder) -> bool:
    """Refuses the standard library, programs and the run's folder, since importing runs code."""
    top, *rest = module.split(".")
    file = own_file(module)
    if file:
        return not file.is_relative_to(folder.path.resolve())
    return top not in sys.stdlib_module_names and "__main__" not in rest
