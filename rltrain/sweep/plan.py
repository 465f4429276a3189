"""Expands a sweep into checked runs, each with its folder, before any of them starts.

Says which preset a sweep's runs start from, since the default depends on the environment.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from rltrain.config import overrides
from rltrain.config.checks import continuation, validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolving, values_of
from rltrain.config.schema import Settings
from rltrain.envs import simulator
from rltrain.envs.make import source_of
from rltrain.logs.open import open_log
from rltrain.runs.folder import RunFolder, safe_name
from rltrain.support.errors import BadInput
from rltrain.support.terminal import Terminal


class Preset(NamedTuple):
    env: str
    algo: str
    option: str  # "default" where that did not come to `auto`
    description: str  # as a single run prints it

    @property
    def source(self) -> str:
        """The same for runs that start from the same settings."""
        return self.description if self.option == "default" else self.option


def preset_of(composer: Composer, config: DictConfig) -> Preset:
    choices = config.hydra.runtime.choices
    env, algo, option = (choices.get(group) or "" for group in ("env", "algo", "preset"))
    return Preset(env, algo, option, composer.describe_preset(config))


def overview(presets: Sequence[Preset]) -> str:
    """A line, or one for each source of settings if the runs did not all get the same."""
    sources: dict[tuple[str, str], set[str]] = defaultdict(set)  # by environment and algorithm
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
    """The environments that have it, with the algorithm where another one's differs."""
    elsewhere = {preset.env for preset in presets if preset.source != source}
    names = (
        f"{preset.algo} on {preset.env}" if preset.env in elsewhere else preset.env
        for preset in presets
        if preset.source == source
    )
    return list(dict.fromkeys(names))


LONGEST_NAME, MOST_RUNS = 80, 10_000
TUNE = "tune=td3 or tune=ddpg"  # the search spaces that rltrain ships, for messages


class Planned(NamedTuple):
    name: str
    overrides: list[str]
    settings: Settings
    preset: Preset


def sweep_arguments(config: DictConfig, composer: Composer, arguments: Sequence[str]) -> list[str]:
    """Those in `hydra.sweeper.params`, then the command line's, which replace them."""
    params = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    by_key = {overrides.read(a).key_or_group: a for a in composer.prepare([*params, *arguments])}
    return [a for a in by_key.values() if not overrides.read(a).is_hydra_override()]


def grid(composer: Composer, arguments: Sequence[str]) -> list[Planned]:
    jobs, swept = overrides.expand(arguments, MOST_RUNS, composer.loader)
    planned: dict[str, Planned] = {}  # by the name in lower case, as some disks see it
    seen: set[str] = set()
    with closing(Terminal()) as terminal:
        composed = _values(composer, jobs, swept, terminal)
        for job, (values, preset) in zip(jobs, composed, strict=True):
            settings, varied = validate(values), [job[i] for i in swept]
            if repr(settings) in seen:
                twice = " ".join(argument.lstrip("+") for argument in varied)
                raise BadInput(f"The sweep has the run {twice} twice. Remove the repeated value.")
            seen.add(repr(settings))
            name = _name(varied, taken=planned)
            planned[name.lower()] = Planned(name, job, settings, preset)
    check_sources([run.settings for run in planned.values()])
    return list(planned.values())


def _values(
    composer: Composer, jobs: list[list[str]], swept: list[int], terminal: Terminal
) -> list[tuple[dict[str, Any], Preset]]:
    """Each job's settings. Composing is slow, so jobs that differ only in plain values share it."""
    read = cache(overrides.read)
    families: dict[tuple[str, ...], list[int]] = defaultdict(list)
    plain = [
        i
        for i in swept
        if read(jobs[0][i]).is_force_add()
        and not any(isinstance(read(job[i]).value(), dict) for job in jobs)
    ]
    for number, job in enumerate(jobs):
        families[tuple(job[i] for i in swept if i not in plain)].append(number)
    values: dict[int, tuple[dict[str, Any], Preset]] = {}
    for numbers in families.values():
        config = composer.compose(jobs[numbers[0]])
        preset = preset_of(composer, config)
        with resolving(config):
            for number in numbers:
                for override in (read(jobs[number][i]) for i in plain):
                    OmegaConf.update(
                        config, override.key_or_group, override.value(), force_add=True
                    )
                composer.check_env(config)
                values[number] = values_of(config), preset
                terminal.show_if_slow(len(values), len(jobs), "Checking the runs")
    return [values[number] for number in range(len(jobs))]


def check_sources(runs: Sequence[Settings]) -> None:
    """Their logs and their environments. None is played, and the user's own are not built."""
    for data in {repr(run.data): run.data for run in runs if run.data.path}.values():
        open_log(data)
    for env in {repr(run.env): run.env for run in runs if run.env.exists}.values():
        source = source_of(env)
        source.check()
        if source.is_harmless_to_build:
            simulator.Simulator(env).close()


def _name(varied: list[str], taken: Container[str]) -> str:
    pairs = [argument.lstrip("+").partition("=")[::2] for argument in varied]
    words = [f"{key.rpartition('.')[2]}-{_value_name(value)}" for key, value in pairs]
    name = safe_name("_".join(words) or "run", longest=1000)
    if len(name) > LONGEST_NAME or name.lower() in taken:
        name = f"{name[:LONGEST_NAME]}_{zlib.crc32(json.dumps(varied).encode()):08x}"
    return name


def _value_name(value: str) -> str:
    sign = "-" if value.startswith("-") else ""
    return sign + safe_name(value.replace(",", "x"))


def place(planned: Sequence[Planned], out: Path) -> list[Planned]:
    """Gives each run the folder that holds it already, whatever the sweep varied then."""
    held = {
        folder.path.name: folder.read_config()
        for folder in map(RunFolder, sorted(out.iterdir()))
        if folder.holds_run()
    }
    spare = defaultdict(list)  # by seed, which spares a large sweep most of the comparisons
    for name in sorted(held.keys() - {run.name for run in planned}):
        spare[held[name]["seed"]].append(name)
    placed = []
    for run in planned:
        if run.name not in held:
            placed.append(_in_a_spare_folder(run, spare[run.settings.seed], held))
            continue
        settings, conflicts = continuation(held[run.name], run.settings, may_extend=True)
        if conflicts:
            raise BadInput(
                f"{out / run.name} holds a run with other settings ({'; '.join(conflicts)}). "
                "Choose another out=, or sweep over the old and the new values."
            )
        placed.append(run._replace(settings=settings))
    return placed


def _in_a_spare_folder(run: Planned, names: list[str], held: dict[str, Any]) -> Planned:
    """Gives the run the first of these folders that holds it, and takes that off the list."""
    for name in names:
        settings, conflicts = continuation(held[name], run.settings)
        if not conflicts:
            names.remove(name)
            return run._replace(name=name, settings=settings)
    return run


def is_done(run: Planned, out: Path) -> bool:
    summary = RunFolder(out / run.name).read_summary()
    if summary.get("status") != "finished":
        return False
    reached_goal = summary["steps"] < summary["target_steps"]
    return reached_goal or summary["target_steps"] == run.settings.steps
