"""rltrain record."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import count, islice
from statistics import fmean

from rltrain.cli.arguments import split_paths
from rltrain.compose.checks import validate
from rltrain.compose.commands import command_settings, run_settings, split_env_keys
from rltrain.compose.composer import Composer
from rltrain.compose.interpolation import resolve
from rltrain.envs.environment import Environment
from rltrain.experience.logs import record
from rltrain.policy.controller import Controller
from rltrain.policy.evaluation import Evaluator, refuse_other_spaces
from rltrain.policy.load import load_for_run
from rltrain.policy.policy import Policy
from rltrain.settings.commands import RecordCommand
from rltrain.settings.schema import Settings
from rltrain.storage.folder import RunFolder
from rltrain.support import modes
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.text import number
from rltrain.tracking.terminal import Terminal, say, warn

USAGE = "rltrain record RUN|module:name env=ID episodes=N to=PATH"


def main(arguments: list[str]) -> int:
    paths, pairs = split_paths(arguments)
    env_keys, others = split_env_keys(pairs)
    options = command_settings("record", RecordCommand, others)
    if len(paths) != 1 or not options.to:
        raise BadInput(f"Give one run or controller, and where to write: {USAGE}.")
    record.check(to := user_path(options.to))
    player, settings = _player(str(paths[0]), env_keys, options)
    returns: list[float] = []
    rows = limited = 0
    with (
        Environment(settings.env) as env,
        modes.standard(threads=1),
        closing(Terminal()) as terminal,
    ):
        if isinstance(player, Policy):
            refuse_other_spaces(env, player)
        evaluator = Evaluator(env, settings.eval.max_steps, warn)
        play = partial(record.play, env, player, options.noise, evaluator.cap)

        def counted() -> Iterator[record.Recording]:
            nonlocal rows, limited
            for episode in islice(evaluator.each(play, count(options.seed)), options.episodes):
                returns.append(sum(episode.rewards))
                rows, limited = rows + len(episode.rewards), limited + episode.limited
                terminal.show_if_slow(len(returns), options.episodes, "Episodes")
                yield episode

        record.write(counted(), env, to)
    mean = number(fmean(returns))
    if limited:
        warn(f"{limited:,} of the controller's actions lay outside the bounds, and were limited.")
    say(f"Wrote {to}: {options.episodes:,} episodes, {rows:,} rows, mean return {mean}.")
    return 0


def _player(
    source: str, env_keys: list[str], options: RecordCommand
) -> tuple[Policy | Controller, Settings]:
    if ":" not in source or user_path(source).exists():
        folder = RunFolder.existing(user_path(source))
        settings = run_settings(folder, env_keys)
        return load_for_run(folder.saved_policy(options.policy), settings), settings
    if options.policy != "latest":
        raise BadInput(
            f"policy= picks among a run's policies, and {source} is a controller. Drop it."
        )
    if not any(key.startswith("env=") for key in env_keys):
        raise BadInput(f"Say which environment {source} is to control: {USAGE}.")
    return Controller(source, "controller"), validate(resolve(Composer().compose(env_keys)))
