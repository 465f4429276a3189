"""`rltrain record` writes the episodes of a run's policy, or of the user's controller, as a log."""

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
from rltrain.envs.base import Environments
from rltrain.envs.open import open_for_scoring
from rltrain.evaluation import record
from rltrain.evaluation.baseline import UserCode, UserController
from rltrain.evaluation.rollout import Limit, Score
from rltrain.logs.open import PARQUET
from rltrain.policy.base import Controller
from rltrain.policy.policy import Policy
from rltrain.runs import trust
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import load_for_run
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.memory import free_memory
from rltrain.support.signals import signals_held
from rltrain.support.terminal import Terminal, number, say, warn

USAGE = "rltrain record RUN|module:name env=ID episodes=N to=PATH"
OTHER_COLUMNS = 5  # A row also holds its episode, its step, its reward and two flags.


@search.command()
def main(arguments: list[str]) -> int:
    paths, pairs = split_paths(arguments)
    env_keys, others = split_env_keys(pairs)
    options = command_settings("record", RecordCommand, others)
    if len(paths) != 1 or not options.to:
        raise BadInput(f"Give one run folder or controller, and a path to write to: {USAGE}.")
    to = user_path(options.to)
    record.check(to)
    source, settings = _load(str(paths[0]), env_keys, options)
    tally = _Tally()
    with (
        open_for_scoring(settings.env, warn, episodes=options.episodes) as envs,
        isolation.standard(threads=1),
        closing(Terminal()) as terminal,
    ):
        if isinstance(source, Policy):
            source.refuse_other_spaces(envs.observations, envs.actions)
            controller: Controller = source
        else:
            controller = UserController(source, envs.simulator, envs.size)
        limit = Limit(envs, settings.eval.max_steps, is_firm=True)
        _check_memory(envs, limit.steps, options.episodes if to.suffix.lower() in PARQUET else 0)
        played = record.play(envs, controller, options.noise, limit, options.seed)
        episodes = islice(played, options.episodes)
        show = partial(terminal.show_if_slow, total=options.episodes, what="Episodes")
        with signals_held():  # A signal may cut an episode short, but not the writing.
            record.write(tally.counted(episodes, show), envs, to)
    if tally.clipped:
        warn(f"{tally.clipped:,} of the recorded actions lay outside the bounds, and were clipped.")
    mean = number(fmean(tally.returns))
    say(f"Wrote {to}: {len(tally.returns):,} episodes, {tally.steps:,} rows, mean return {mean}.")
    if tally.interruption:
        raise tally.interruption
    return 0


def _check_memory(envs: Environments, steps: int, kept_episodes: int) -> None:
    """Refuses a Parquet file that will not fit in memory, where it is put together."""
    row = 4 * envs.observations.size + 8 * (envs.actions.size + OTHER_COLUMNS)
    needed = kept_episodes * steps * row
    if needed > free_memory():
        raise BadInput(
            f"{kept_episodes:,} episodes of up to {steps:,} steps may need {needed / 2**30:,.1f} "
            "GiB of memory, which is not free. Lower episodes, or write a .csv, which needs none."
        )


def _load(
    name: str, env_keys: list[str], options: RecordCommand
) -> tuple[Policy | UserCode, Settings]:
    """Returns the policy or the code that the name stands for, and the settings to play with."""
    if ":" not in name or user_path(name).exists():
        folder = RunFolder.existing(user_path(name))
        settings = run_settings(folder.read_config(), env_keys)
        file = folder.saved_policy(options.policy)
        trust.check_playing(folder, settings, env_keys, file)
        return load_for_run(file, settings, options.policy), settings
    if options.policy != "latest":
        raise BadInput(
            f"policy= picks among a run's policies, but {name} is a controller. Drop policy=."
        )
    if not any(key.startswith("env=") for key in env_keys):
        raise BadInput(f"Say which environment {name} is to control: {USAGE}.")
    code = UserCode(name, "controller")
    config = Composer().compose([as_typed(key) for key in env_keys])
    return code, validate(resolve(config))


@dataclass
class _Tally:
    """What has been recorded so far, and what ended the recording early."""

    returns: list[float] = field(default_factory=list)
    steps: int = 0
    clipped: int = 0
    interruption: BaseException | None = None

    def counted(
        self, episodes: Iterator[record.Recorded], show: Callable[[int], None]
    ) -> Iterator[record.Recorded]:
        """Passes the episodes on. A signal or an error ends them, so that earlier ones are kept."""
        while True:
            try:
                with signals_held(False):
                    recorded = next(episodes, None)
            except BaseException as error:
                if not self.returns:
                    raise
                self.interruption = error
                return
            if recorded is None:
                return
            score = Score.of(recorded.episode)
            self.returns.append(score.total)
            self.steps += score.length
            self.clipped += score.clipped
            show(len(self.returns))
            yield recorded
