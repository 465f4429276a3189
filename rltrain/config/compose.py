"""Composes the YAML files and the command line with Hydra, and chooses the default preset."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import overrides, own_keys
from rltrain.config.algorithms import ALGORITHMS, FOR_MUJOCO, PAPERS_STEPS
from rltrain.config.hydra_internals import (
    ConfigLoaderImpl,
    create_config_search_path,
    get_overrides_dirname,
)
from rltrain.config.parse import hint_for_key, keys
from rltrain.config.problems import Defaults, problem_class
from rltrain.config.schema import TASK_SECTIONS, Settings
from rltrain.config.sources import CONFIGS, NAMES_NEED_VALUES, SHIPPED, AnyEnvironment, YamlFolder
from rltrain.support.errors import BadInput, missing_extra, suggest

GROUPS = ("algo", "env", "network", "hparams", "noise", "replay", "preset")
STEPS_BY_PRESET = {"auto": 100_000, "task": 100_000}
MUJOCO = re.compile(
    r"(.*:)?(Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|InvertedDoublePendulum"
    r"|InvertedPendulum|Pusher|Reacher|Swimmer|Walker2d)-v\d+"
)
PLUGIN_EXTRAS = {"submitit": "slurm", "launcher/ray": "ray"}  # Each extra installs that plugin.

# rltrain does not act on these keys of Hydra. Each has its harmless values, and a remedy.
_IGNORED = {
    "job.chdir": ((None, False), "rltrain never changes directory"),
    "output_subdir": ((".hydra", None), "A run's settings are in its config.yaml"),
}
IGNORED_IN_A_RUN: dict[str, Any] = _IGNORED | {
    "job.env_set": (({},), "Set the variables in your shell, or add -m"),
    "job.env_copy": (([],), "The run has your shell's variables"),
    "callbacks": (({},), "Hydra's callbacks work only in a sweep, so add -m"),
}
IGNORED_IN_A_SWEEP: dict[str, Any] = _IGNORED
IGNORED_IN_A_STUDY = {"sweep.subdir": (("???",), "A trial's folder is named for its number")}


class DefaultPreset(NamedTuple):
    """The preset that a run gets if the user has chosen none."""

    option: str  # The option "default" changes nothing.
    description: str  # A run prints this among its first lines.


class Composer:
    """Composes the config called `name`. The files in the user's `folders` replace shipped ones."""

    def __init__(self, folders: Sequence[str] = (), name: str = "train") -> None:
        self.folders = folders
        self.name = name
        if version.getbase() is None:
            version.setbase("1.3")
        setup_globals()
        Plugins.instance().register(YamlFolder)
        Plugins.instance().register(AnyEnvironment)
        path = create_config_search_path(None)
        path.prepend("rltrain", f"yaml://{CONFIGS}")
        for folder in reversed(folders):
            if not Path(folder).is_dir():
                raise BadInput(f"There is no config folder {folder}. Check the path.")
            path.prepend("user", f"yaml://{Path(folder).absolute()}")
        path.prepend("any-env", "any-env://", anchor=SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(path)
        self.latest = OmegaConf.create()

    def compose(self, arguments: Sequence[str], sweep: bool = False) -> DictConfig:
        """Returns the config for these arguments, with the defaults that its environment wants."""
        mode = RunMode.MULTIRUN if sweep else RunMode.RUN
        for argument in arguments:
            key, _, value = argument.partition("=")
            if key == "log.to" and "[" not in value:
                raise BadInput(f"{argument} must be a list. Write 'log.to=[{value}]'.")
        with self._explaining_errors():
            prepared = _with_emptying(self.prepare(arguments))
            config = self.loader.load_configuration(self.name, prepared, mode)
            # The environment is known only now, since any of the files may have chosen it.
            wanted = _wanted_by_problem(config)
            if wanted.algo and not self._is_algo_chosen(config, prepared):
                prepared.append(f"algo={wanted.algo}")
                config = self.loader.load_configuration(self.name, prepared, mode)
            default = self._default_preset(config)
            if choice(config, "preset") == "default" and default and default.option != "default":
                prepared.append(f"preset={default.option}")
                config = self.loader.load_configuration(self.name, prepared, mode)
            _fill_in(config, wanted)
            self.check_env(config)
            _refuse_overruled(config, arguments)
            own_keys.refuse_lookalikes(config)
            _choose_folder(config, arguments, sweep or config.hydra.mode == RunMode.MULTIRUN)
        OmegaConf.copy_cache(self.latest, config)  # All runs of a sweep then share one ${now:...}.
        self.latest = config
        return config

    def prepare(self, arguments: Sequence[str]) -> list[str]:
        """Lets new keys such as env.kwargs.g past Hydra. The schema refuses the unknown ones."""
        prepared = []
        for argument in map(overrides.without_removal, arguments):
            override = overrides.read(argument)
            key = override.key_or_group
            sets_name = key in ("algo.name", "noise.name", "replay.name")
            if sets_name or (key in GROUPS and override.is_add()):
                group = key.partition(".")[0]
                option = argument.partition("=")[2]
                raise BadInput(
                    f"{argument} would not load that option's values. Write {group}={option}."
                )
            if key == "auto":
                raise BadInput(
                    f"{argument}: rltrain fills in this list itself. Write KEY=auto instead."
                )
            if key.removeprefix("env.") in TASK_SECTIONS and argument.startswith(f"{key}=["):
                raise BadInput(f"{argument} is a list, {NAMES_NEED_VALUES}")
            is_group = self.loader.repository.group_exists(key)
            if key == "experiment" and not is_group:
                raise BadInput(
                    f"{argument}: no config folder has an experiment/ subfolder. Name your config "
                    "folder with --config-dir FOLDER."
                )
            # Hydra itself sees to it that a key of the user's own is in a file, or has a plus.
            is_for_hydra = own_keys.is_own(key) and not argument.startswith("+")
            if is_group or is_for_hydra or override.is_hydra_override() or override.is_delete():
                prepared.append(argument)
            else:
                prepared.append(f"++{argument.lstrip('+')}")
        return prepared

    def describe_preset(self, config: DictConfig) -> str:
        """Says which preset applies, and why if the user did not choose it."""
        chosen = choice(config, "preset")
        default = self._default_preset(config)
        if default and chosen in ("default", default.option):
            return default.description
        return chosen

    def refuse_ignored(self, config: DictConfig, ignored: dict[str, Any]) -> None:
        """Raises if the user has set one of these keys of Hydra, on which nothing would act."""
        hydra = OmegaConf.to_container(config.hydra)
        for key, (harmless, remedy) in ignored.items():
            value: Any = hydra
            for part in key.split("."):
                value = value[part]
            if value not in harmless:
                raise BadInput(f"hydra.{key} would do nothing here, so remove it. {remedy}.")

    def check_env(self, config: DictConfig) -> None:
        """Refuses an `env.id` that would silently get the tuning of another environment's file."""
        chosen = choice(config, "env")
        env = config.get("env")
        if not isinstance(env, DictConfig) or OmegaConf.is_interpolation(env, "id") or not chosen:
            return
        if not _has_env_file(chosen, self.folders) and env.get("id") != chosen:
            raise BadInput(
                f"env.id is {env.get('id')}, but the settings are those of env={chosen}. Choose it "
                "as an option instead: env=ID, or `- override env: ID` in your file's defaults."
            )

    def _is_algo_chosen(self, config: DictConfig, arguments: list[str]) -> bool:
        """Returns whether the user has chosen the algorithm, in a file or on the command line."""
        if not choice(config, "algo"):  # A run's config.yaml has the algorithm filled in.
            return True
        defaults = self.loader.compute_defaults_list(self.name, arguments, RunMode.MULTIRUN)
        return "algo" in defaults.overrides.override_choices

    def _default_preset(self, config: DictConfig) -> DefaultPreset | None:
        """Returns None for a run's config.yaml, which has everything filled in."""
        env = choice(config, "env")
        if not env:
            return None
        algo = OmegaConf.select(config, "algo.name")
        algorithm = ALGORITHMS.get(algo, ALGORITHMS["td3"])
        wanted = _wanted_by_problem(config)
        if algorithm.unrolls or (algorithm.has_own_size and not wanted.preset):
            return DefaultPreset("default", f"none, since algo={algo} has its own settings")
        if wanted.preset:
            return DefaultPreset(wanted.preset, f"{wanted.preset}, {wanted.reason}")
        has_shipped_file = _has_env_file(env, [str(CONFIGS)])
        # The shipped files are tuned for online learning from vectors, not for a log or pictures.
        is_tuned = has_shipped_file and not (algorithm.offline or algorithm.sees_pictures)
        if is_tuned or _has_env_file(env, self.folders):
            reason = f"env/{env}.yaml has the settings for this environment"
            return DefaultPreset("default", f"none, since {reason}")
        if algorithm.sees_pictures:
            return DefaultPreset(
                option="paper" if has_shipped_file else "default",
                description="paper, the default for images; preset=pixels_small suits a CPU",
            )
        if MUJOCO.fullmatch(env) and not has_shipped_file:
            return DefaultPreset("default", FOR_MUJOCO)  # train.yaml has the paper's values.
        return DefaultPreset("auto", "auto, the default; preset=paper gives the authors' settings")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turns Hydra's errors into messages that name a remedy."""
        try:
            yield
        except MissingConfigException as error:
            raise self._missing_config(error.missing_cfg_file or self.name) from None
        except RecursionError:
            raise BadInput(
                "The files' defaults lists name each other in a circle. Remove one of those "
                "entries."
            ) from None
        except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
            _explain_missing_key(str(error))
            if "Cannot merge DictConfig with ListConfig" in str(error.__cause__):
                raise BadInput(
                    f"{str(error).removeprefix('Error merging override ++')} mixes up a list and a "
                    "mapping. Write a list as [a,b], and a mapping as {name:value}."
                ) from None
            for group in GROUPS:
                if f"override '{group}'. No match" in str(error):
                    raise BadInput(
                        f"{self.name}.yaml has its {group} filled in, so {group}= cannot swap it. "
                        f"Set single keys, as in {group}.KEY=VALUE."
                    ) from None
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise BadInput(f"The settings cannot be composed: {error}{cause}") from None

    def _missing_config(self, file: str) -> Exception:
        wanted = re.sub(r"\.ya?ml$", "", file)
        if wanted.endswith(SHIPPED):
            name = wanted.removesuffix(SHIPPED)
            return BadInput(f"{name}.yaml names itself in its defaults. Remove that entry.")
        for plugin, extra in PLUGIN_EXTRAS.items():
            if wanted.startswith("hydra/") and plugin in wanted and not _is_installed(plugin):
                return missing_extra(wanted, extra)
        group, _, option = wanted.rpartition("/")
        if group == "algo" and "." in option:
            return BadInput(f"algo={option} is not built in. Write algo._target_={option}.")
        hint = suggest(option, self.loader.get_group_options(group))
        return BadInput(
            f"Unknown {group or 'config'} {option}. {hint}\n"
            f"For your own, write {wanted}.yaml in a folder and add --config-dir FOLDER."
        )


def choice(config: DictConfig, group: str) -> str:
    """Returns the option that was chosen for a group, or "" if the config has no such group."""
    return config.hydra.runtime.choices.get(group) or ""


def _explain_missing_key(error: str) -> None:
    """Raises if Hydra's error is about a key that the config lacks."""
    unknown = re.match(r"Could not override '(.+)'\.\nTo append", error)
    if unknown:
        key = unknown[1]
        hint = hint_for_key(key, dict(keys(Settings)))
        raise BadInput(f"Unknown key {key}. {hint} For a key of your own, write +{key}=VALUE.")
    absent = re.match(r"Could not delete from config\. '(.+)' does not exist", error)
    if absent:
        raise BadInput(f"~{absent[1]}: there is no such key, or it is null already. Drop it.")


def _choose_folder(config: DictConfig, arguments: Sequence[str], is_sweep: bool) -> None:
    """Lets Hydra's key for the folder stand for `out`. The command line beats a file."""
    typed = {item.key_or_group: item for item in map(overrides.read, arguments)}
    mode = "sweep" if is_sweep else "run"
    is_preferred = f"hydra.{mode}.dir" in typed or _is_null(config, "out")
    if "out" not in typed and is_preferred and not OmegaConf.is_missing(config.hydra[mode], "dir"):
        OmegaConf.update(config, "out", f"${{hydra.{mode}.dir}}", force_add=True)
    # Hydra's own name would show the plus signs and the preset that were added here.
    naming = config.hydra.job.config.override_dirname
    named = [
        replace(item, input_line=str(item.input_line).lstrip("+"))
        for item in typed.values()
        if not item.is_hydra_override()
    ]
    config.hydra.job.override_dirname = get_overrides_dirname(
        named, [*naming.exclude_keys, "out", "jobs"], naming.item_sep, naming.kv_sep
    )


def _with_emptying(prepared: list[str]) -> list[str]:
    """Makes KEY={} empty a mapping. Hydra would merge it, which changes nothing."""
    arguments = []
    for argument in prepared:
        emptied = re.fullmatch(r"(\+\+[^=]+)=\s*\{\s*\}\s*", argument)
        if emptied:
            arguments.append(f"{emptied[1]}=null")
        arguments.append(argument)
    return arguments


def _wanted_by_problem(config: DictConfig) -> Defaults:
    env: Any = OmegaConf.to_container(config.env) if OmegaConf.is_dict(config.get("env")) else {}
    return problem_class(env).defaults(env)


def _fill_in(config: DictConfig, wanted: Defaults) -> None:
    """Sets the keys that no file can. A preset's `steps` would overrule an environment's."""
    preset = choice(config, "preset")
    if preset != wanted.preset:
        wanted = Defaults()
    if _is_null(config, "steps"):
        config.steps = wanted.steps or STEPS_BY_PRESET.get(preset, PAPERS_STEPS)
    if _is_null(config.get("env"), "num_envs"):
        config.env.num_envs = wanted.num_envs or 1
    if _is_null(config.get("log"), "label"):
        config.log.label = choice(config, "experiment") or None
    if "auto" in config:
        config.auto = None  # The numbers in a copy of a run's config.yaml count as typed.


def _is_null(section: Any, key: str) -> bool:
    if not (OmegaConf.is_dict(section) and key in section):
        return False
    return not OmegaConf.is_interpolation(section, key) and section[key] is None


def _refuse_overruled(config: DictConfig, arguments: Sequence[str]) -> None:
    name = choice(config, "algo")
    if name not in ALGORITHMS:
        return
    for argument in arguments:
        if argument.startswith(ALGORITHMS[name].overrules):
            raise BadInput(
                f"{argument} cannot apply, since algo={name} overrules it. Drop it, and set single "
                "keys if you need to."
            )


def _has_env_file(name: str, folders: Sequence[str]) -> bool:
    files = (Path(folder, "env", name + end) for folder in folders for end in (".yaml", ".yml"))
    return any(file.exists() for file in files)


def _is_installed(plugin: str) -> bool:
    name = plugin.rpartition("/")[2]
    return any(f"hydra_{name}_" in path for path in Plugins.instance().class_name_to_class)
