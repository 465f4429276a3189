"""Expands a sweep into checked runs, each with its folder, before any of them starts."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from rltrain.config import overrides
from rltrain.config.checks import continuation, validate
from rltrain.config.compose import Composer, choice
from rltrain.config.interpolation import resolving, values_of
from rltrain.config.schema import Settings
from rltrain.config.stored import differences, experiment
from rltrain.envs import simulator
from rltrain.envs.make import source_of
from rltrain.logs.open import open_log
from rltrain.runs.folder import RunFolder, folders_under
from rltrain.support.errors import BadInput
from rltrain.support.terminal import Terminal
from rltrain.sweep.names import Wish, folders

MOST_RUNS = 10_000  # A larger sweep is taken for a typing error.
TUNE = "tune=td3 or tune=ddpg"  # Messages recommend these search spaces, which rltrain ships.


class Preset(NamedTuple):
    """The preset that a run starts from. The default depends on its environment and algorithm."""

    env: str
    algo: str
    option: str  # This is "default" where no preset changes anything.
    description: str  # A single run prints this text.

    @property
    def source(self) -> str:
        """A text that is the same for runs that start from the same settings."""
        return self.description if self.option == "default" else self.option


class Planned(NamedTuple):
    """One run of a sweep. `name` is its folder's."""

    name: str
    overrides: list[str]
    settings: Settings
    preset: Preset


def sweep_arguments(config: DictConfig, composer: Composer, arguments: Sequence[str]) -> list[str]:
    """Returns the arguments in `hydra.sweeper.params` and on the command line, which wins."""
    params = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    by_key = {}
    for argument in composer.prepare([*params, *arguments]):
        override = overrides.read(argument)
        if not override.is_hydra_override():
            by_key[override.key_or_group] = argument
    return list(by_key.values())


def grid(composer: Composer, arguments: Sequence[str], naming: Sequence[str] = ()) -> list[Planned]:
    """Returns a checked run for each combination of the arguments' values.

    `naming` has the arguments for Hydra that name folders. Each run's `out` is the sweep's folder.
    """
    jobs, swept = overrides.expand(arguments, MOST_RUNS, composer.loader)
    planned = []
    wishes = []
    seen: set[str] = set()
    with closing(Terminal()) as terminal:
        composed = _values(composer, jobs, swept, naming, terminal)
    for job, (values, preset, subdir) in zip(jobs, composed, strict=True):
        settings = validate(values)
        varied = [job[i] for i in swept]
        # `auto` may come to a listed number, and the folder does not make it another run.
        identity = repr(replace(settings, auto=None, out=None))
        if identity in seen:
            twice = " ".join(argument.lstrip("+") for argument in varied)
            raise BadInput(f"The sweep has the run {twice} twice. Remove the repeated value.")
        seen.add(identity)
        planned.append(Planned(name="", overrides=job, settings=settings, preset=preset))
        wishes.append(Wish(settings.out, subdir, varied))
    out, names = folders(wishes)
    check_sources([run.settings for run in planned])
    return [
        run._replace(name=name, settings=replace(run.settings, out=out))
        for run, name in zip(planned, names, strict=True)
    ]


def _values(
    composer: Composer,
    jobs: list[list[str]],
    swept: list[int],
    naming: Sequence[str],
    terminal: Terminal,
) -> list[tuple[dict[str, Any], Preset, str]]:
    """Returns each job's values, its preset, and its hydra.sweep.subdir.

    Composing is slow, so a family of jobs that differ only in plain values is composed once.
    """
    read = cache(overrides.read)
    first = composer.compose([*naming, *jobs[0]], sweep=True)
    # Hydra's job has a number and a name, which only composing that very job gives.
    templates = f"{first.hydra.sweep} {OmegaConf.masked_copy(first, 'out')}"
    may_name_job = re.search(r"\$\{hydra[.:]job", templates)
    plain = [
        i
        for i in swept
        if read(jobs[0][i]).is_force_add()
        and not any(isinstance(read(job[i]).value(), dict) for job in jobs)
        and not may_name_job
    ]
    families: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, job in enumerate(jobs):
        families[tuple(job[i] for i in swept if i not in plain)].append(number)
    values: dict[int, tuple[dict[str, Any], Preset, str]] = {}
    for numbers in families.values():
        arguments = [*naming, *jobs[numbers[0]]]
        config = composer.compose(arguments, sweep=True) if values else first
        config.hydra.job.num = numbers[0]
        config.hydra.job.id = numbers[0]
        preset = preset_of(composer, config)
        with resolving(config):
            for number in numbers:
                for override in (read(jobs[number][i]) for i in plain):
                    key = override.key_or_group
                    OmegaConf.update(config, key, override.value(), force_add=True)
                composer.check_env(config)
                values[number] = values_of(config), preset, config.hydra.sweep.get("subdir", "")
                terminal.show_if_slow(len(values), len(jobs), "Checking the runs")
    return [values[number] for number in range(len(jobs))]


def check_sources(runs: Sequence[Settings]) -> None:
    """Checks the runs' logs and environments. None is stepped, and the user's are not built."""
    for data in {repr(run.data): run.data for run in runs if run.data.path}.values():
        open_log(data)
    for env in {repr(run.env): run.env for run in runs if run.env.exists}.values():
        source = source_of(env)
        source.check()
        if source.is_harmless_to_build:
            simulator.Simulator(env).close()


def runs_in(out: Path) -> dict[str, RunFolder]:
    """Returns the runs that a sweep's folder holds, by their paths inside it."""
    found = {str(path.relative_to(out)): RunFolder(path) for _, path in folders_under([out])}
    return {name: folder for name, folder in found.items() if name != "." and folder.holds_run()}


def place(planned: Sequence[Planned], out: Path) -> list[Planned]:
    """Gives each run the folder that holds it already, whatever the sweep varied then.

    A run keeps the numbers that `auto` gave it, although they may follow from fewer steps. A new
    seed takes the same numbers, so that all the seeds of a setting stay one setting.
    """
    held = {name: folder.read_config() for name, folder in runs_in(out).items()}
    # The folders that no run is named for are sorted by seed, which saves most comparisons.
    spare = defaultdict(list)
    for name in sorted(held.keys() - {run.name for run in planned}):
        spare[held[name]["seed"]].append(name)
    has_one_length = len({run.settings.steps for run in planned}) == 1
    placed = []
    for run in planned:
        if run.name not in held:
            placed.append(_in_a_spare_folder(run, spare[run.settings.seed], held, has_one_length))
            continue
        settings, conflicts = continuation(held[run.name], run.settings, may_extend=True)
        if conflicts:
            raise BadInput(
                f"{out / run.name} holds a run with other settings ({'; '.join(conflicts)}). "
                "Choose another out=, or sweep over the old and the new values."
            )
        placed.append(run._replace(settings=settings))

    going_on = {run.name: asdict(run.settings) for run in placed if run.name in held}
    _refuse_unlike_seeds(planned, placed, held, out)
    by_setting = {_setting(config): config for config in (held | going_on).values()}
    examples = [config for config in by_setting.values() if config["auto"]]
    return [run if run.name in held else _like_other_seeds(run, examples) for run in placed]


def _setting(config: dict[str, Any]) -> str:
    """Returns a text that is the same for runs that differ only in their seeds."""
    return experiment(config | {"seed": None})


def _like_other_seeds(run: Planned, examples: list[dict[str, Any]]) -> Planned:
    """Gives a new run the automatic numbers of a stored run of its setting, if there is one."""
    for stored in examples:
        if stored["steps"] == run.settings.steps:
            settings, conflicts = continuation(stored, run.settings, free=("seed",))
            if not conflicts:
                return run._replace(settings=settings)
    return run


def _refuse_unlike_seeds(
    planned: Sequence[Planned], placed: Sequence[Planned], held: dict[str, Any], out: Path
) -> None:
    """Refuses to extend seeds that began with other numbers, and so would stay rivals."""
    seeds = defaultdict(list)
    for wanted, run in zip(planned, placed, strict=True):
        if run.name in held:
            seeds[_setting(asdict(wanted.settings))].append(run)
    for first, *others in seeds.values():
        if all(held[run.name]["steps"] == run.settings.steps for run in (first, *others)):
            continue
        for run in others:
            pair = asdict(first.settings), asdict(run.settings)
            changes = differences(*pair, apart_from=("seed", "auto"))
            if changes:
                raise BadInput(
                    f"{first.name} and {run.name} in {out} began with other settings "
                    f"({'; '.join(changes)}), so they differ in more than the seed. Choose "
                    "another out=."
                )


def _in_a_spare_folder(
    run: Planned, names: list[str], held: dict[str, Any], may_extend: bool
) -> Planned:
    """Gives the run the first of these folders that holds it, and takes that off the list."""
    for name in sorted(names, key=lambda name: -held[name]["steps"]):
        stored = held[name]
        # A folder that is named for its steps keeps them. So does an older run, which has not
        # noted which of its numbers were typed.
        is_extensible = may_extend and "steps-" not in name and stored["auto"] is not None
        if stored["auto"] is None and "gamma-" in name:  # An older run's name shows a typed gamma.
            stored = stored | {"auto": []}
        settings, conflicts = continuation(stored, run.settings, is_extensible)
        if not conflicts:
            names.remove(name)
            return run._replace(name=name, settings=settings)
    return run


def is_done(run: Planned, out: Path) -> bool:
    """Returns whether the run has finished the steps now wanted, or reached `stop_at_return`."""
    summary = RunFolder(out / run.name).read_summary()
    if summary.get("status") != "finished":
        return False
    reached_goal = summary["steps"] < summary["target_steps"]
    return reached_goal or summary["target_steps"] == run.settings.steps


def preset_of(composer: Composer, config: DictConfig) -> Preset:
    return Preset(
        env=choice(config, "env"),
        algo=choice(config, "algo"),
        option=choice(config, "preset"),
        description=composer.describe_preset(config),
    )


def overview(presets: Sequence[Preset]) -> str:
    """Returns a line on the runs' preset, or one for each if they did not all get the same."""
    sources: dict[tuple[str, str], set[str]] = defaultdict(set)  # The key is (env, algo).
    descriptions: dict[str, str] = {}
    for preset in presets:
        sources[preset.env, preset.algo].add(preset.source)
        # `auto` is called the default only if it is that for all.
        known = descriptions.setdefault(preset.source, preset.description)
        if known != preset.description:
            descriptions[preset.source] = preset.option
    if len(descriptions) == 1:
        (description,) = descriptions.values()
        return f"  preset  {description or 'none, since the config file has all the settings'}"
    if any(len(found) > 1 for found in sources.values()):
        options = dict.fromkeys(preset.option for preset in presets)
        return f"  preset  {', '.join(options)}, as swept"
    lines = ["  preset  not the same for all, so the runs differ in their settings too:"]
    for source, description in descriptions.items():
        lines.append(f"    {', '.join(_names(presets, source))}: {description}")
    lines.append("  To give them all the same, add preset=auto or preset=paper.")
    return "\n".join(lines)


def _names(presets: Sequence[Preset], source: str) -> list[str]:
    """Returns the environments with this source, naming the algorithm where that matters."""
    elsewhere = {preset.env for preset in presets if preset.source != source}
    names = (
        f"{preset.algo} on {preset.env}" if preset.env in elsewhere else preset.env
        for preset in presets
        if preset.source == source
    )
    return list(dict.fromkeys(names))
