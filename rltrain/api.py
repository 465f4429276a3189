"""The Python interface: `rltrain.train` and `rltrain.evaluate`."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

from rltrain.config.compose import Composer
from rltrain.config.overrides import from_python, train_request
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import conclude
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.signals import passing_signals_on
from rltrain.support.terminal import warn
from rltrain.training.launch import is_sweep, train_one

TAKEN_ON_TRUST = (
    "This folder holds a run already, and rltrain cannot tell whether what env= takes from your "
    "script or notebook is still the same. If you have changed it, choose another out."
)


def train(
    overrides: Sequence[str] | Mapping[str, Any] = (), env: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Trains one run and returns its summary, whose `folder` can be passed to `load_policy`.

    `overrides` are the command line's arguments, or a dict of keys and values. `env` is a
    `gym.Env` class, or a function that makes one. Raises `BadInput` or `RunFailed`. An interrupt
    saves the run, and the same call with out= its folder goes on with it. With `env`, that call
    may also give more steps.
    """
    with _with_env(from_python(overrides), env) as arguments:
        request = train_request(arguments)
        composer = Composer(request.config_folders, request.config_name)
        config = composer.compose(request.overrides, sweep=request.multirun)
        if request.show or request.completion or is_sweep(config, request):
            raise BadInput(
                "rltrain.train trains one run. Use the command line for sweeps and --cfg."
            )
        needs_python = any(argument.startswith("env=__main__:") for argument in arguments)
        if needs_python and request.out and RunFolder(user_path(request.out)).holds_run():
            warn(TAKEN_ON_TRUST)
        summary = train_one(composer, config, request, may_extend=env is not None)
    conclude(summary, needs_python)
    if "signal" in summary:  # the run is saved; now the calling program gets its signal
        signal.raise_signal(summary.pop("signal"))
    return summary


def evaluate(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    env: Callable[..., Any] | None = None,
) -> list[dict[str, Any]]:
    """Plays a run's policy without noise, and returns the rows of episodes.csv.

    `overrides` are those of `rltrain eval`, and `env` is as for `train`. A row has `controller`,
    each key of a grid, `seed`, `return`, `length`, and then further figures.
    """
    from rltrain.evaluation.command import score  # late, since training needs none of it

    folder = RunFolder.existing(user_path(run))
    with passing_signals_on(), _with_env(from_python(overrides), env) as arguments:
        return score(folder, arguments)[0].rows()


@contextmanager
def _with_env(arguments: list[str], env: Callable[..., Any] | None) -> Iterator[list[str]]:
    """The arguments, with an env= that stands for the given class or function."""
    if env is None:
        yield arguments
        return
    if any(argument.lstrip("+").startswith(("env=", "env.id=")) for argument in arguments):
        raise BadInput("The environment is given twice: in the overrides and as env=. Drop one.")
    from rltrain.envs.registry import given

    with given(env) as env_id:
        yield [f"env={env_id}", *arguments]
