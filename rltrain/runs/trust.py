"""A run may come from anyone, so the code that its config.yaml names is checked before it runs.

A name passes if it is a registered id, a subclass of what its key expects, or in the user's own
files. Anything else must be named on the command line.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import gymnasium as gym

from rltrain.config.names import code_names
from rltrain.config.problems import (
    Problem,
    problem_of,
)
from rltrain.config.schema import Settings
from rltrain.envs.simulator import import_simulator
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.provenance import own_file
from rltrain.support import imports
from rltrain.support.errors import BadInput
from rltrain.support.terminal import command

WRAPPERS = "gymnasium:Wrapper gymnasium.vector:VectorWrapper"
# For each key: the classes that it expects, and how the command line names it.
EXPECTED = {
    "env": ("gymnasium:Env gymnasium.vector:VectorEnv", "env={}"),
    "env.plant": ("gymnasium:Env", "env.plant={}"),
    "env.output": (None, "env.output={}"),
    "env.wrappers": (WRAPPERS, "env.wrappers=[{}]"),
    "env.train_wrappers": (WRAPPERS, "env.train_wrappers=[{}]"),
    "network.actor": ("torch.nn:Module", "network.actor._target_={}"),
    "network.critic": ("torch.nn:Module", "network.critic._target_={}"),
    "algo._target_": ("rltrain.agents.base:Agent", "algo._target_={}"),
    "eval.baseline": (None, "eval.baseline={}"),
}
PLANT = ("env", "env.plant", "env.output", "env.wrappers")


def check(
    folder: RunFolder,
    settings: Settings,
    arguments: Sequence[str],
    keys: Sequence[str] = (*EXPECTED,),
) -> None:
    """`keys` are those whose code the command is going to run."""
    typed = {argument.lstrip("+").partition("=")[0] for argument in arguments}
    if "env" in typed:  # a task file names these
        typed |= {"env.plant", "env.output"}
    if "env.plant" in keys:
        _check_places(problem_of(settings.env), folder, "env.plant" in typed)
    for key in keys:
        kind, argument = EXPECTED[key]
        if typed & {key, f"{key}._target_", f"{key}.id"}:
            continue
        for name in code_names(settings)[key]:
            if not _is_expected(name, key, kind, folder):
                raise BadInput(
                    f"{folder.config} would run {name} as its {key}, and that is neither a class "
                    "of the kind expected nor in your own files. If you trust it, name it yourself "
                    f"by adding:\n{command(argument.format(name))}"
                )


def check_playing(
    folder: RunFolder, settings: Settings, arguments: Sequence[str], policy_file: Path
) -> None:
    """For a command that plays this policy on the run's plant."""
    check(folder, settings, arguments, (*PLANT, *actor_key(policy_file)))


def _check_places(problem: Problem, folder: RunFolder, is_typed: bool) -> None:
    """A binary is code too, and so is whatever can be imported from the problem's folders."""
    places = [*problem.module_folders(), *problem.binaries()]
    if not is_typed and any(p.resolve().is_relative_to(folder.path.resolve()) for p in places):
        raise BadInput(
            f"{folder.config} would run a plant that lies in the run's own folder. If you trust "
            f"it, name it yourself by adding:\n{command(f'env.plant={problem.env.plant}')}"
        )
    for path in problem.module_folders():
        imports.search(path)


def actor_key(policy_file: Path) -> tuple[str, ...]:
    """The key of the user's actor, if this policy has one."""
    network = tensor_file.load(policy_file, "policy")["settings"]["network"]
    return ("network.actor",) if network["actor"] else ()


def _is_expected(name: str, key: str, kind: str | None, folder: RunFolder) -> bool:
    module_name, attribute = name.rsplit(":", 1) if key in PLANT[:2] else imports.split(name)
    if not (module_name and _may_import(module_name, folder)):
        return False
    # A simulator may set the process's modes on import, and they must stay with it.
    module = (
        import_simulator(module_name) if key == "env" else imports.import_module(module_name, key)
    )
    found = getattr(module, attribute, None)
    if found is None or (key in PLANT[:2] and attribute in gym.registry):
        return True  # an id, or a name whose use will say that it is missing
    while isinstance(found, partial):
        found = found.func
    if (
        kind
        and isinstance(found, type)
        and issubclass(found, tuple(map(resolve_name, kind.split())))
    ):
        return True
    if key == "env.plant" and type(found).__module__.startswith(("control.", "scipy.signal.")):
        return True
    # Where it is defined counts, since the user's module also holds all that it has imported.
    home = getattr(found, "__module__", None) or ""
    return home == "__main__" or own_file(home) is not None


def _may_import(module: str, folder: RunFolder) -> bool:
    """Importing runs code too: Python has modules that do things, and so may the run's folder."""
    top, *rest = module.split(".")
    if file := own_file(module):
        return not file.is_relative_to(folder.path.resolve())
    return top not in sys.stdlib_module_names and "__main__" not in rest
