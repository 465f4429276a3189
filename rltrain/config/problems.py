"""The kinds of problem that a run can solve: an environment, or a control task.

`Problem` describes an environment. A control task replaces it with a subclass in control/, which
is loaded by name, as an algorithm is. `problem_class` picks between the two,
and nothing here imports torch or any of the user's code.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from rltrain.config.schema import TASK_KEYS, TASK_SECTIONS, Env, Settings, is_task_file
from rltrain.support import search
from rltrain.support.errors import BadInput

TASK = "rltrain.control.problem:TaskProblem"
# A policy file may hold these controllers too, which `policy=` and `baseline=` then name.
BUILT_IN = ("pid", "lqg")
NO_BUILT_IN = (
    "rltrain tunes a PID and an LQG only for a task file, env=FILE.yaml. Name your own as "
    "module:Class."
)


class Defaults(NamedTuple):
    """What a problem prefers where the user has not chosen. None leaves the usual default."""

    algo: str | None = None
    preset: str | None = None
    reason: str = ""  # A run's first lines give this reason for the preset.
    num_envs: int | None = None  # This and `steps` apply only under that preset.
    steps: int | None = None


class Problem:
    """A Gymnasium environment, as the settings describe it."""

    # Each layer above has a class that a kind of problem may replace with a subclass.
    PARTS: ClassVar[dict[str, str]] = {
        "source": "rltrain.envs.make:Source",
        "wiring": "rltrain.training.build:Wiring",
        "verdict": "rltrain.evaluation.paired:Verdict",
        "findings": "rltrain.evaluation.results:Findings",
    }
    UNUSED_KEYS: ClassVar[tuple[str, ...]] = (
        *TASK_KEYS,
        *TASK_SECTIONS,
    )  # They lie under `env`.
    baseline: ClassVar[str | None] = None  # The policy is compared with this unless told otherwise.
    starts_trained: ClassVar[bool] = False  # Its policy acts sensibly before the first update.
    must_repeat: ClassVar[bool] = False  # Its episodes must be the same for the same seed.

    def __init__(self, env: Env) -> None:
        self.env = env

    def part(self, name: str) -> Any:
        """Imports one of the classes in `PARTS`, which will work on this problem's code."""
        self.enter()
        return resolve_name(self.PARTS[name])

    def enter(self) -> None:
        """Makes the names of modules mean this problem's files, and not an earlier problem's."""
        search.use_task_folder(self.folder())

    @classmethod
    def defaults(cls, env: Mapping[str, Any]) -> Defaults:
        """`env` is the section as it was composed, before any check."""
        return Defaults()

    def conflicts(self, settings: Settings) -> Iterator[str]:
        """Yields a message for each setting that cannot go with this problem."""
        if is_task_file(self.env.id):
            yield f"{self.env.id} names no plant. Add a line such as `plant: heater:derivative`."
        for key in self.UNUSED_KEYS:
            if getattr(self.env, key) not in (None, {}):
                yield (
                    f"env.{key} is a key of a control task. Give a task file with env=FILE.yaml, "
                    "or drop the key."
                )

    def refuse_unsuited(self, settings: Settings) -> None:
        """Refuses an algorithm or a baseline that a new run on this problem cannot use."""
        if settings.eval.baseline in BUILT_IN:
            raise BadInput(NO_BUILT_IN)

    @property
    def has_gradients(self) -> bool:
        """Whether an algorithm can differentiate through its model."""
        return False

    @property
    def label(self) -> str:
        """A short name, for a new run's folder."""
        return self.env.id.rpartition(":")[2]

    def time_limit(self) -> int | None:
        """Returns an episode's length in the policy's steps, if the settings alone show it."""
        from gymnasium import registry

        limit = self.env.max_episode_steps
        if not limit and self.env.id in registry:
            limit = registry[self.env.id].max_episode_steps
        return -(-limit // self.env.action_repeat) if limit else None

    def code_names(self) -> dict[str, list[str]]:
        """Returns the `module:name` of the code that it runs, by the key that names that code."""
        return {"env": [self.env.id] if ":" in self.env.id else []}

    def folder(self) -> Path | None:
        """Returns the folder in which its code is looked for first, if it has one."""
        return None

    def task_file(self) -> Path | None:
        """Returns where the file that its settings were read from lies, or lay."""
        return search.located(self.env.id) if is_task_file(self.env.id) else None

    def binaries(self) -> list[Path]:
        """Returns the files of compiled code that it runs."""
        return []

    def plant_file(self) -> Path | None:
        """Returns the file that defines its plant, if that is not Python source."""
        return None


def problem_class(env: Mapping[str, Any]) -> type[Problem]:
    return resolve_name(TASK) if env.get("plant") else Problem


def problem_of(env: Env) -> Problem:
    return problem_class(vars(env))(env)
