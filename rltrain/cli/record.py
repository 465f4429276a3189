"""rltrain record."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean

from rltrain.cli.arguments import split_paths
from rltrain.config.checks import validate
from rltrain.config.commands import RecordCommand
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import as_typed, command_settings, run_settings, split_env_keys
from rltrain.config.schema import Settings
from rltrain.envs import isolation
from rltrain.envs.open import open_for_scoring
from rltrain.evaluation import record
from rltrain.evaluation.baseline import Law, OwnController
from rltrain.evaluation.rollout import Limit, Score
from rltrain.policy.base import Controller
from rltrain.policy.policy import Policy
from rltrain.runs import trust
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import load_for_run
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.signals import signals_held
from rltrain.support.terminal import Terminal, number, say, warn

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
        open_for_scoring(settings.env, warn, episodes=options.episodes) as plant,
        isolation.standard(threads=1),
        closing(Terminal()) as terminal,
    ):
        if isinstance(player, Policy):
            player.refuse_other_spaces(plant.observations, plant.actions)
            controller: Controller = player
        else:
            controller = OwnController(player, plant.size, plant.actions, plant.simulator.boundary)
        limit = Limit(plant, settings.eval.max_steps, is_firm=True)
        played = record.play(plant, controller, options.noise, limit, options.seed)
        episodes = islice(played, options.episodes)
        show = partial(terminal.show_if_slow, total=options.episodes, what="Episodes")
        with signals_held():  # a signal may cut an episode short, but not the writing
            record.write(tally.finished(episodes, show), plant, to)
    if tally.clipped:
        warn(f"{tally.clipped:,} of its actions lay outside the bounds, and were clipped.")
    mean = number(fmean(tally.returns))
    say(f"Wrote {to}: {len(tally.returns):,} episodes, {tally.rows:,} rows, mean return {mean}.")
    if tally.interruption:
        raise tally.interruption
    return 0


@dataclass
class _Tally:
    returns: list[float] = field(default_factory=list)
    rows: int = 0
    clipped: int = 0
    interruption: BaseException | None = None

    def finished(
        self, episodes: Iterator[record.Recorded], show: Callable[[int], None]
    ) -> Iterator[record.Recorded]:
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
            score = Score.of(episode.episode)
            self.returns.append(score.total)
            self.rows += score.length
            self.clipped += score.clipped
            show(len(self.returns))
            yield episode


def _player(
    source: str, env_keys: list[str], options: RecordCommand
) -> tuple[Policy | Law, Settings]:
    if ":" not in source or user_path(source).exists():
        folder = RunFolder.existing(user_path(source))
        settings = run_settings(folder.read_config(), env_keys)
        file = folder.saved_policy(options.policy)
        trust.check_playing(folder, settings, env_keys, file)
        return load_for_run(file, settings, options.policy), settings
    if options.policy != "latest":
        raise BadInput(
            f"policy= picks among a run's policies, and {source} is a controller. Drop it."
        )
    if not any(key.startswith("env=") for key in env_keys):
        raise BadInput(f"Say which environment {source} is to control: {USAGE}.")
    return Law(source, "controller"), validate(
        resolve(Composer().compose(list(map(as_typed, env_keys))))
    )
