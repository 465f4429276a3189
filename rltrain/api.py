"""The Python interface: `rltrain.train`, `rltrain.evaluate` and `rltrain.load_agent`."""

import os
import shlex
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import quoted, train_request
from rltrain.config.stored import dotted
from rltrain.config.yaml_files import escaped
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import conclude
from rltrain.support import imports, search
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.signals import passing_signals_on
from rltrain.support.terminal import say, warn
from rltrain.training.launch import follow_repeated_run, is_sweep, train_one

if TYPE_CHECKING:
    from rltrain.agents.base import Agent

Overrides = Sequence[str] | Mapping[str, Any]
GivenEnv = str | PathLike[str] | Callable[..., Any] | None
TAKEN_ON_TRUST = (
    "This folder holds a run already, and rltrain cannot tell whether the code and values that {} "
    "takes from your script or notebook are still the same. If you have changed them, choose "
    "another out=."
)


@search.command()
def train(
    overrides: Overrides = (),
    env: GivenEnv = None,
    agent: "type[Agent] | None" = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains one run and returns its summary, whose `folder` can be passed to `load_policy`.

    `overrides` are the command line's arguments, or a dict of keys and values. `env` is an id, a
    `gym.Env` class, or a function that makes one. `agent` is one of the classes in
    `rltrain.agents`, or a subclass. With `quiet`, only warnings are printed.

    Raises `BadInput` or `RunFailed`. An interrupt saves the run, and the same call with out= its
    folder goes on with it. With `env` or `agent`, that call may also give more steps.
    """
    with ExitStack() as stack:
        request = train_request(_as_arguments(overrides, env, stack))
        composer = Composer(request.config_folders, request.config_name)
        config = composer.compose(request.overrides, sweep=request.multirun)
        if request.show or request.completion or is_sweep(config, request):
            raise BadInput(
                "rltrain.train trains one run. Use the command line for sweeps and --cfg."
            )
        arguments = request.overrides
        if agent is not None:
            arguments = [*arguments, *_choosing(agent, config, arguments, stack)]
            config = composer.compose(arguments)
        for note in follow_repeated_run(request):
            (warn if quiet else say)(note)
        from_caller = [a.partition("=")[0] for a in arguments if imports.CALLER in a]
        out = resolve(config).get("out") if from_caller else None
        if out and RunFolder(user_path(out)).holds_run():
            warn(TAKEN_ON_TRUST.format(f"{from_caller[0]}="))
        may_extend = bool(env or agent or from_caller)
        summary = train_one(composer, config, may_extend, quiet)
    if not quiet:
        needs_python = bool(from_caller) if summary["status"] == "stopped" else "env" in from_caller
        conclude(summary, needs_python)
    if "signal" in summary:  # The run is saved, so the calling program can have its signal.
        signal.raise_signal(summary.pop("signal"))
    return summary


@search.command()
def evaluate(
    run: str | PathLike[str], overrides: Overrides = (), env: GivenEnv = None
) -> list[dict[str, Any]]:
    """Plays a run's policy without noise, and returns the rows of episodes.csv.

    `overrides` are those of `rltrain eval`, and `env` is as for `train`. A row has `controller`,
    each key of a grid, `seed`, `return`, `length`, and then further figures. If the plant or the
    task file has changed since training, each row says how under `changed`.
    """
    from rltrain.evaluation.command import score  # Training needs none of this.

    folder = RunFolder.existing(user_path(run))
    with passing_signals_on(), ExitStack() as stack:
        return score(folder, _as_arguments(overrides, env, stack))[0].rows()


@search.command()
def load_agent(run: str | PathLike[str], agent: "type[Agent] | None" = None) -> "Agent":
    """Returns the agent of a run's checkpoint on the CPU, with its actor, critics and normalizer.

    It imports the run's own agent and networks. Pass `agent` if that class has no file.
    """
    from rltrain.training import saved_agent  # Bad input to `train` does not wait for torch.

    with ExitStack() as stack:
        target = stack.enter_context(imports.given(agent)) if agent else None
        return saved_agent.load(RunFolder.existing(user_path(run)), target)


def _choosing(agent: Any, config: DictConfig, arguments: list[str], stack: ExitStack) -> list[str]:
    """Returns the further arguments that make a run use this class."""
    from rltrain.agents import base, custom

    keys = {argument.lstrip("+").partition("=")[0] for argument in arguments}
    if "algo._target_" in keys:
        raise BadInput("The agent is given twice: in the overrides and as agent=. Drop one.")
    names = custom.algorithms_of(agent)
    if not names:
        raise BadInput(f"agent= is {agent!r}. Give a class from rltrain.agents, or a subclass.")
    added = []
    if config.algo.name not in names:
        if "algo" in keys:
            raise BadInput(
                f"{agent.__name__} does not go with algo={config.algo.name}. Drop algo= from the "
                "overrides."
            )
        added.append(f"algo={names[0]}")
    if agent is not base.agent_class(names[0]):
        added.append(f"algo._target_={stack.enter_context(imports.given(agent))}")
    return added


def _as_arguments(overrides: Overrides, env: GivenEnv, stack: ExitStack) -> list[str]:
    """Returns the command line's arguments, from a list or a string of them, or from a dict.

    Each class that is given as an object gets a name, which lasts as long as `stack`.
    """
    arguments: list[Any]
    if isinstance(overrides, Mapping):
        pairs = dotted(overrides).items()
        arguments = [f"{key}={_as_text(value, key, stack)}" for key, value in pairs]
    elif isinstance(overrides, str):
        arguments = shlex.split(overrides)
    else:
        arguments = list(overrides) if isinstance(overrides, Iterable) else [overrides]
    if not all(isinstance(argument, str) for argument in arguments):
        raise BadInput(
            f"The overrides are {overrides!r}. Give a list of 'key=value' texts or a dict, and "
            "give your environment's class as the argument env=."
        )
    if env is None:
        return arguments
    if any(argument.lstrip("+").startswith(("env=", "env.id=")) for argument in arguments):
        raise BadInput("The environment is given twice: in the overrides and as env=. Drop one.")
    if isinstance(env, str | PathLike):
        return [f"env={os.fspath(env)}", *arguments]
    from rltrain.envs.registry import given

    return [f"env={stack.enter_context(given(env))}", *arguments]


def _as_text(value: Any, key: str, stack: ExitStack) -> str:
    """Writes a value in Hydra's grammar, so that text stays text."""
    if isinstance(value, type) and key == "callbacks":
        return stack.enter_context(imports.given(value))
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers become Python's.
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | PathLike):
        text = os.fspath(value)
        if key in ("out", "to"):  # These paths do not pass through Hydra's grammar.
            return f"'{escaped(text) if key == 'out' else text}'"
        return quoted(escaped(text))
    if isinstance(value, Mapping):
        items = [f"{name}:{_as_text(item, key, stack)}" for name, item in value.items()]
        return "{" + ",".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_as_text(item, key, stack) for item in value) + "]"
    raise BadInput(
        f"{key} is {value!r}, which a run's config.yaml cannot hold. Give numbers, text, lists and "
        "dicts. Name a wrapper or network as 'module.Class', and give the environment's class as "
        "the argument env=."
    )
