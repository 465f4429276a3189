"""rltrain record."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from statistics import fmean

from rltrain.api import trust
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
from rltrain.support.unwinding import signals_held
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
    tally = _Tally()
    with (
        Environment(settings.env) as env,
        modes.standard(threads=1),
        closing(Terminal()) as terminal,
    ):
        if isinstance(player, Policy):
            refuse_other_spaces(env, player)
        evaluator = Evaluator(env, settings.eval.max_steps, warn)
        play = partial(record.play, env, player, options.noise, evaluator.cap)
        episodes = islice(evaluator.each(play, count(options.seed)), options.episodes)
        show = partial(terminal.show_if_slow, total=options.episodes, what="Episodes")
        with signals_held():  # a signal may cut an episode short, but not the writing
            record.write(tally.finished(episodes, show), env, to)
    if tally.limited:
        warn(f"{tally.limited:,} of its actions lay outside the bounds, and were clipped.")
    mean = number(fmean(tally.returns))
    say(f"Wrote {to}: {len(tally.returns):,} episodes, {tally.rows:,} rows, mean return {mean}.")
    if tally.interruption:
        raise tally.interruption
    return 0


@dataclass
class _Tally:
    returns: list[float] = field(default_factory=list)
    rows: int = 0
    limited: int = 0
    interruption: BaseException | None = None

    def finished(
        self, episodes: Iterator[record.Recording], show: Callable[[int], None]
    ) -> Iterator[record.Recording]:
        """Ends early on a signal or a failure, so that the episodes before it are kept."""
        while True:
            try:
                with signals_held(False):
                    episode = next(episodes, None)
            except BaseException as error:
                if not self.returns:
                    raise
                self.interruption, episode = error, None
            if episode is None:
                return
            self.returns.append(sum(episode.rewards))
            self.rows += len(episode.rewards)
            self.limited += episode.limited
            show(len(self.returns))
            yield episode


def _player(
    source: str, env_keys: list[str], options: RecordCommand
) -> tuple[Policy | Controller, Settings]:
    if ":" not in source or user_path(source).exists():
        folder = RunFolder.existing(user_path(source))
        settings = run_settings(folder, env_keys)
        file = folder.saved_policy(options.policy)
        trust.check(folder, settings, env_keys, (*trust.PLANT, *trust.actor_key(file)))
        return load_for_run(file, settings), settings
    if options.policy != "latest":
        raise BadInput(
            f"policy= picks among a run's policies, and {source} is a controller. Drop it."
        )
    if not any(key.startswith("env=") for key in env_keys):
        raise BadInput(f"Say which environment {source} is to control: {USAGE}.")
    return Controller(source, "controller"), validate(resolve(Composer().compose(env_keys)))
