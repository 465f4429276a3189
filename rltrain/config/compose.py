"""Composes the YAML files and the command line with Hydra.

Which settings a run starts from when the user has chosen no preset.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

from rltrain.config import overrides
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.hydra_internals import ConfigLoaderImpl, create_config_search_path
from rltrain.config.problems import (
    Defaults,
    problem_class,
)
from rltrain.config.sources import CONFIGS, SHIPPED, AnyEnvironment, YamlFolder
from rltrain.support.errors import BadInput, missing_extra, suggest

STEPS = {"auto": 100_000, "task": 100_000}  # by the preset
STEPS_OTHERWISE = 1_000_000
MUJOCO = re.compile(
    r"(.*:)?(Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|InvertedDoublePendulum"
    r"|InvertedPendulum|Pusher|Reacher|Swimmer|Walker2d)-v\d+"
)


class Default(NamedTuple):
    option: str  # of the group `preset`. "default" is the one that changes nothing
    description: str  # for the run's first lines


def default_for(
    algo: str | None, env: str, has_own_file: bool, has_shipped_file: bool, wanted: Defaults
) -> Default:
    algorithm = ALGORITHMS.get(algo or "td3", ALGORITHMS["td3"])
    if algorithm.unrolls or (algorithm.has_own_size and not wanted.preset):
        return Default("default", f"none, since algo={algo} has its own settings")
    if wanted.preset:
        return Default(wanted.preset, f"{wanted.preset}, {wanted.reason}")
    # The shipped files are tuned for playing with vector observations, not for a log or pictures.
    is_tuned = has_shipped_file and not (algorithm.offline or algorithm.sees_pictures)
    if has_own_file or is_tuned:
        return Default(
            "default", f"none, since env/{env}.yaml has the settings for this environment"
        )
    paper = "paper" if has_shipped_file else "default"
    if algorithm.sees_pictures:
        return Default(paper, "paper, the default for pictures; preset=pixels_small suits a CPU")
    if MUJOCO.fullmatch(env) and not has_shipped_file:
        return Default(paper, "paper, the default for MuJoCo tasks; preset=auto learns sooner")
    return Default("auto", "auto, the default; preset=paper gives the authors' settings")


GROUPS = ("algo", "env", "network", "hparams", "noise", "replay", "preset")
PLUGIN_EXTRAS = {"submitit": "slurm", "launcher/ray": "ray"}
# Hydra's keys that rltrain would not act on: the values that agree with what it does, and a remedy.
_IGNORED = {
    "job.chdir": ((None, False), "rltrain never changes directory"),
    "output_subdir": ((".hydra", None), "A run's settings are in its config.yaml"),
}
IGNORED_IN_A_RUN: dict[str, Any] = _IGNORED | {
    "run.dir": (("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",), "Use out: FOLDER"),
    "job.env_set": (({},), "Set the variables in your shell, or add -m"),
    "job.env_copy": (([],), "The run has your shell's variables"),
    "callbacks": (({},), "They work in a sweep, so add -m"),
}
IGNORED_IN_A_SWEEP: dict[str, Any] = _IGNORED | {
    "sweep.dir": (("multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",), "Use out: FOLDER"),
    "sweep.subdir": (("${hydra.job.num}",), "rltrain names each run's folder for what varies"),
}


class Composer:
    def __init__(self, folders: Sequence[str] = (), name: str = "train") -> None:
        """The user's `folders` are searched first, so their files replace those shipped."""
        self.folders, self.name = folders, name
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

    def prepare(self, arguments: Sequence[str]) -> list[str]:
        """Lets new keys such as env.kwargs.g through. The schema refuses the unknown ones."""
        prepared = []
        for argument in arguments:
            override = overrides.read(argument)
            key = override.key_or_group
            if key in ("algo.name", "noise.name", "replay.name") or (
                key in GROUPS and override.is_add()
            ):
                group, option = key.partition(".")[0], argument.partition("=")[2]
                raise BadInput(
                    f"{argument} would not load that option's values. Write {group}={option}."
                )
            if key == "auto":
                raise BadInput(f"{argument}: rltrain fills in that list. Write KEY=auto instead.")
            is_group = self.loader.repository.group_exists(key)
            if key == "experiment" and not is_group:
                raise BadInput(
                    f"{argument}: no config folder has an experiment/ in it. Name yours with "
                    "--config-dir FOLDER."
                )
            plain = not (is_group or override.is_hydra_override() or override.is_delete())
            prepared.append(f"++{argument.lstrip('+')}" if plain else argument)
        return prepared

    def compose(self, arguments: Sequence[str], sweep: bool = False) -> DictConfig:
        mode = RunMode.MULTIRUN if sweep else RunMode.RUN
        for argument in arguments:
            if argument.startswith("log.to=") and "[" not in argument:
                raise BadInput(f"{argument} must be a list. Write 'log.to=[{argument[7:]}]'.")
        with self._explaining():
            prepared = self.prepare(arguments)
            config = self.loader.load_configuration(self.name, prepared, mode)
            # The environment is known only now, since any of the files may have chosen it.
            wanted = _wanted_by_problem(config)
            if wanted.algo and not self._has_algo(config, prepared):
                prepared.append(f"algo={wanted.algo}")
                config = self.loader.load_configuration(self.name, prepared, mode)
            default = self._default_for(config)
            is_unchosen = config.hydra.runtime.choices.get("preset") == "default"
            if is_unchosen and default and default.option != "default":
                prepared.append(f"preset={default.option}")
                config = self.loader.load_configuration(self.name, prepared, mode)
            _fill_in_sizes(config, wanted)
            if OmegaConf.is_dict(config.get("log")) and _is_null(config.log, "label"):
                config.log.label = config.hydra.runtime.choices.get("experiment")
            self.check_env(config)
            _refuse_overruled(config, arguments)
        return config

    def _has_algo(self, config: DictConfig, arguments: list[str]) -> bool:
        """Whether the user has chosen one, in a file or on the command line."""
        if not config.hydra.runtime.choices.get("algo"):  # a run's config.yaml has it filled in
            return True
        defaults = self.loader.compute_defaults_list(self.name, arguments, RunMode.MULTIRUN)
        return "algo" in defaults.overrides.override_choices

    def describe_preset(self, config: DictConfig) -> str:
        """Which one applies, and why if the user did not choose it."""
        chosen, default = config.hydra.runtime.choices.get("preset"), self._default_for(config)
        if default and chosen in ("default", default.option):
            return default.description
        return chosen or ""

    def _default_for(self, config: DictConfig) -> Default | None:
        choices = config.hydra.runtime.choices
        if not (env := choices.get("env")):  # a run's config.yaml has everything filled in
            return None
        files = _has_env(env, self.folders), _has_env(env, [str(CONFIGS)])
        return default_for(
            OmegaConf.select(config, "algo.name"), env, *files, _wanted_by_problem(config)
        )

    def refuse_ignored(self, config: DictConfig, ignored: dict[str, Any]) -> None:
        for key, (harmless, remedy) in ignored.items():
            value: Any = OmegaConf.to_container(config.hydra)
            for part in key.split("."):
                value = value[part]
            if value not in harmless:
                raise BadInput(f"hydra.{key} would do nothing here, so remove it. {remedy}.")

    def check_env(self, config: DictConfig) -> None:
        """Another id under a shipped environment's file would keep that one's tuning."""
        choice, env = config.hydra.runtime.choices.get("env"), config.get("env")
        if not isinstance(env, DictConfig) or OmegaConf.is_interpolation(env, "id") or not choice:
            return
        if not _has_env(choice, self.folders) and env.get("id") != choice:
            raise BadInput(
                f"env.id is {env.get('id')}, but the settings are those of env={choice}. Choose it "
                "as an option instead: env=ID, or `- override env: ID` in your file's defaults."
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            wanted = re.sub(r"\.ya?ml$", "", error.missing_cfg_file or self.name)
            if wanted.endswith(SHIPPED):
                name = wanted.removesuffix(SHIPPED)
                raise BadInput(f"{name}.yaml names itself in its defaults. Remove that.") from None
            for plugin, extra in PLUGIN_EXTRAS.items():
                if wanted.startswith("hydra/") and plugin in wanted and not _installed(plugin):
                    raise missing_extra(wanted, extra) from None
            group, _, option = wanted.rpartition("/")
            hint = suggest(option, self.loader.get_group_options(group))
            raise BadInput(
                f"Unknown {group or 'config'} {option}. {hint}\n"
                f"For your own, write {wanted}.yaml in a folder and add --config-dir FOLDER."
            ) from None
        except RecursionError:
            raise BadInput(
                "The files' defaults lists name each other in a circle. Break it."
            ) from None
        except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
            if group := next((g for g in GROUPS if f"override '{g}'. No match" in str(error)), ""):
                raise BadInput(
                    f"{self.name}.yaml has its {group} filled in, so {group}= cannot swap it. "
                    f"Set single keys, as in {group}.KEY=VALUE."
                ) from None
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise BadInput(f"The settings cannot be composed: {error}{cause}") from None


def _wanted_by_problem(config: DictConfig) -> Defaults:
    env: Any = OmegaConf.to_container(config.env) if OmegaConf.is_dict(config.get("env")) else {}
    return problem_class(env).defaults(env)


def _fill_in_sizes(config: DictConfig, wanted: Defaults) -> None:
    """The preset's file cannot do this, since it would overrule an environment's `steps`."""
    preset = config.hydra.runtime.choices.get("preset")
    if preset != wanted.preset:
        wanted = Defaults()
    if _is_null(config, "steps"):
        config.steps = wanted.steps or STEPS.get(preset, STEPS_OTHERWISE)
    if OmegaConf.is_dict(config.get("env")) and _is_null(config.env, "num_envs"):
        config.env.num_envs = wanted.num_envs or 1


def _is_null(section: DictConfig, key: str) -> bool:
    return key in section and not OmegaConf.is_interpolation(section, key) and section[key] is None


def _refuse_overruled(config: DictConfig, arguments: Sequence[str]) -> None:
    name = config.hydra.runtime.choices.get("algo")
    for argument in arguments if name in ALGORITHMS else ():
        if argument.startswith(ALGORITHMS[name].overrules):
            raise BadInput(
                f"{argument} cannot apply, since algo={name} overrules it. Drop it, and set single "
                "keys if you need to."
            )


def _has_env(name: str, folders: Sequence[str]) -> bool:
    files = (Path(folder, "env", name + end) for folder in folders for end in (".yaml", ".yml"))
    return any(file.exists() for file in files)


def _installed(plugin: str) -> bool:
    name = plugin.rpartition("/")[2]
    return any(f"hydra_{name}_" in c for c in Plugins.instance().class_name_to_class)
