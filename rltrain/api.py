"""The Python interface: `rltrain.train` and `rltrain.evaluate`."""

import os
import shlex
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from rltrain.config.compose import Composer
from rltrain.config.overrides import train_request
from rltrain.config.stored import dotted
from rltrain.config.yaml_files import escaped
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import conclude
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.signals import passing_signals_on
from rltrain.support.terminal import say, warn
from rltrain.training.launch import follow_repeated_run, is_sweep, train_one

TAKEN_ON_TRUST = (
    "This folder holds a run already, and rltrain cannot tell whether what env= takes from your "
    "script or notebook is still the same. If you have changed it, choose another out."
)


@search.command()
def train(
    overrides: Sequence[str] | Mapping[str, Any] = (), env: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Trains one run and returns its summary, whose `folder` can be passed to `load_policy`.

    `overrides` are the command line's arguments, or a dict of keys and values. `env` is a
    `gym.Env` class, or a function that makes one. Raises `BadInput` or `RunFailed`. An interrupt
    saves the run, and the same call with out= its folder goes on with it. With `env`, that call
    may also give more steps.
    """
    with _with_env(_as_arguments(overrides), env) as arguments:
        request = train_request(arguments)
        composer = Composer(request.config_folders, request.config_name)
        config = composer.compose(request.overrides, sweep=request.multirun)
        if request.show or request.completion or is_sweep(config, request):
            raise BadInput(
                "rltrain.train trains one run. Use the command line for sweeps and --cfg."
            )
        for note in follow_repeated_run(request):
            say(note)
        needs_python = any(argument.startswith("env=__main__:") for argument in arguments)
        if needs_python and request.out and RunFolder(user_path(request.out)).holds_run():
            warn(TAKEN_ON_TRUST)
        summary = train_one(composer, config, request, may_extend=env is not None)
    conclude(summary, needs_python)
    if "signal" in summary:  # The run is saved, so the calling program can have its signal.
        signal.raise_signal(summary.pop("signal"))
    return summary


@search.command()
def evaluate(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    env: Callable[..., Any] | None = None,
) -> list[dict[str, Any]]:
    """Plays a run's policy without noise, and returns the rows of episodes.csv.

    `overrides` are those of `rltrain eval`, and `env` is as for `train`. A row has `controller`,
    each key of a grid, `seed`, `return`, `length`, and then further figures. If the plant or the
    task file has changed since training, each row says how under `changed`.
    """
    from rltrain.evaluation.command import score  # Training needs none of this.

    folder = RunFolder.existing(user_path(run))
    with passing_signals_on(), _with_env(_as_arguments(overrides), env) as arguments:
        return score(folder, arguments)[0].rows()


@contextmanager
def _with_env(arguments: list[str], env: Callable[..., Any] | None) -> Iterator[list[str]]:
    """Yields the arguments, with an env= that stands for the given class or function."""
    if env is None:
        yield arguments
        return
    if any(argument.lstrip("+").startswith(("env=", "env.id=")) for argument in arguments):
        raise BadInput("The environment is given twice: in the overrides and as env=. Drop one.")
    from rltrain.envs.registry import given

    with given(env) as env_id:
        yield [f"env={env_id}", *arguments]


def _as_arguments(overrides: Sequence[str] | Mapping[str, Any]) -> list[str]:
    """Returns the command line's arguments, from a list or a string of them, or from a dict."""
    if isinstance(overrides, Mapping):
        return [f"{key}={_as_text(value, key)}" for key, value in dotted(overrides).items()]
    if isinstance(overrides, str):
        return shlex.split(overrides)
    arguments: list[Any] = list(overrides) if isinstance(overrides, Iterable) else [overrides]
    if not all(isinstance(argument, str) for argument in arguments):
        raise BadInput(
            f"The overrides are {overrides!r}. Give a list of 'key=value' texts or a dict, and "
            "give your environment's class as the argument env=."
        )
    return arguments


def _as_text(value: Any, key: str) -> str:
    """Writes a value in Hydra's grammar, so that text stays text."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers become Python's.
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | PathLike):
        text = os.fspath(value)
        if key in ("out", "to"):  # These paths are taken as typed, without Hydra.
            return f"'{text}'"
        return QuotedString(escaped(text), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        items = [f"{name}:{_as_text(item, key)}" for name, item in value.items()]
        return "{" + ",".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_as_text(item, key) for item in value) + "]"
    raise BadInput(
        f"{key} is {value!r}, which a run's config.yaml cannot hold. Give numbers, text, lists and "
        "dicts. Name a wrapper or network as 'module.Class', and give the environment's class as "
        "the argument env=."
    )
