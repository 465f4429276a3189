"""A run may come from anyone, so the code that its config.yaml names is checked before it runs.

A name passes if it is a registered id, a subclass of what its key expects, or in the user's own
files. Anything else must be named on the command line, and so must a file that only shares its name
with one of the run's.
"""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import gymnasium as gym

from rltrain.config.names import MAY_BE_IDS, ONLOOKERS, code_names
from rltrain.config.problems import Problem, problem_of
from rltrain.config.schema import Settings
from rltrain.envs.simulator import import_simulator
from rltrain.runs import origin, provenance, tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.support import imports, search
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
    "callbacks": Expected((), "callbacks=[{}]"),
}
PLAYED = ("env", "env.plant", "env.output", "env.wrappers")  # Playing an episode runs this code.


def check(
    folder: RunFolder,
    settings: Settings,
    arguments: Sequence[str],
    keys: Sequence[str] = (*EXPECTED,),
) -> None:
    """Raises if one of the `keys`, whose code the command will run, names untrusted code.

    The run must have been followed: see origin.py.
    """
    typed = origin.typed_keys(arguments)
    if "env" in typed:  # The task file that the user typed names these.
        typed |= {"env.plant", "env.output"}
    if "env.plant" in keys:
        _check_places(problem_of(settings.env), folder, "env.plant" in typed)
    for key in keys:
        if key in typed:
            continue
        _refuse_namesakes(folder, settings, key)
        for name in code_names(settings)[key]:
            if not _is_expected(name, key, folder):
                raise BadInput(
                    f"{folder.config} would run {name} as its {key}, which is neither a class of "
                    "the expected kind nor in your own files. If you trust it, name it yourself by "
                    f"adding:\n{command(EXPECTED[key].argument.format(name))}"
                )


def check_playing(
    folder: RunFolder, settings: Settings, arguments: Sequence[str], policy_file: Path
) -> None:
    """Checks the code that a command runs to play this policy in the run's environment."""
    origin.follow(folder, arguments)
    check(folder, settings, arguments, (*PLAYED, *actor_key(policy_file)))


def _check_places(problem: Problem, folder: RunFolder, is_typed: bool) -> None:
    """Refuses binaries and modules inside the run's folder."""
    places = filter(None, [problem.folder(), *problem.binaries()])
    if not is_typed and any(p.resolve().is_relative_to(folder.path.resolve()) for p in places):
        raise BadInput(
            f"{folder.config} would run a plant that lies in the run's own folder. If you trust "
            f"it, name it yourself by adding:\n{command(f'env.plant={problem.env.plant}')}"
        )
    problem.enter()


def _refuse_namesakes(folder: RunFolder, settings: Settings, key: str) -> None:
    """Refuses a file that differs from the run's copy and does not lie where the run's did."""
    if key in ONLOOKERS:  # A run keeps no copy of these.
        return
    for pair in provenance.compare(folder, settings, [key]):
        if pair.differs and not origin.is_in_place(folder, pair.file):
            names = ",".join(code_names(settings)[key])
            is_env = key in search.ENV_KEYS
            argument = f"env={settings.env.id}" if is_env else EXPECTED[key].argument.format(names)
            raise BadInput(
                f"{pair.file} is not the file of that name which the run used: see {folder.code}. "
                "Work from the folder that holds the run's own file. If you do mean this file, "
                f"name it yourself by adding:\n{command(argument)}"
            )


def actor_key(policy_file: Path) -> tuple[str, ...]:
    """Returns the key of the user's actor class, if this policy has one."""
    network = tensor_file.load(policy_file, "policy")["settings"]["network"]
    return ("network.actor",) if network["actor"] else ()


def _is_expected(name: str, key: str, folder: RunFolder) -> bool:
    module_name, attribute = name.rsplit(":", 1) if key in MAY_BE_IDS else imports.split(name)
    if not (module_name and _may_import(module_name, key, folder)):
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
    return home == "__main__" or bool(search.file_of(home, search.folders_for(module_name, key)))


def _may_import(module: str, key: str, folder: RunFolder) -> bool:
    """Refuses the standard library, programs and the run's folder, since importing runs code."""
    top, *rest = module.split(".")
    folders = search.folders_for(module, key)
    # A package runs even if it turns out not to have the module.
    packages = accumulate([top, *rest], "{}.{}".format)
    files = [file for name in packages for file in search.files_of(name, folders)]
    if any(file.resolve().is_relative_to(folder.path.resolve()) for file in files):
        return False
    if search.file_of(module, folders):
        return True
    return top not in sys.stdlib_module_names and "__main__" not in rest
