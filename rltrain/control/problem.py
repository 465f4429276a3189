"""A control task as the rest of rltrain sees it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

from rltrain.config.algorithms import ALGORITHMS, FOR_MODELS
from rltrain.config.problems import Defaults, Problem
from rltrain.config.schema import Settings
from rltrain.control.kinds import kind_of
from rltrain.control.task import PID, Task, without_sensor
from rltrain.support import search
from rltrain.support.errors import BadInput

# A task that has one of these settings is refused, since the setting would have no effect.
NOT_FOR_TASKS = (
    "env.wrappers",
    "env.train_wrappers",
    "env.subprocess",
    "env.pixels",
    "eval.video",
    "network.actor",
    "data.path",
    "init_from",
    "env.critic_only",
    "env.keep_info",
)
# These settings have no effect on a task either, so each must keep its default.
UNUSED_BY_TASKS = {"eval.max_steps": 5_000}
UNUSED_BY_SCENARIOS = {"env.success": "last"}  # Only a Gymnasium environment reports success.
# Steps are cheap where rltrain simulates the plant, so an agent that explores gets many.
SIMULATED_ENVS = 16
SIMULATED_STEPS = 400_000


class TaskProblem(Problem):
    """A problem whose `env` is a task file. `Problem` says what each member is for."""

    PARTS: ClassVar[dict[str, str]] = {
        "source": "rltrain.control.environment:TaskSource",
        "wiring": "rltrain.control.training:TaskWiring",
        "verdict": "rltrain.control.verdict:TaskVerdict",
        "findings": "rltrain.control.review:TaskFindings",
    }
    UNUSED_KEYS = ()
    baseline = PID
    starts_trained = True
    must_repeat = True

    @cached_property
    def task(self) -> Task:
        return Task.of(self.env)

    @classmethod
    def defaults(cls, env: Mapping[str, Any]) -> Defaults:
        outputs = env["outputs"].values() if isinstance(env.get("outputs"), dict) else ()
        names_entries = any(isinstance(o, dict) and o.get("at") is not None for o in outputs)
        kind = kind_of(str(env["plant"]), names_entries)
        return Defaults(
            algo=FOR_MODELS if kind.has_gradients else None,
            preset="task",
            reason="the default for a task file",
            num_envs=SIMULATED_ENVS if kind.follows_scenarios else None,
            steps=SIMULATED_STEPS if kind.follows_scenarios else None,
        )

    def conflicts(self, settings: Settings) -> Iterator[str]:
        env = self.env
        self.task.check()
        for key in NOT_FOR_TASKS + self.task.kind.unused_settings:
            if attrgetter(key)(settings) not in (None, False, [], {}):
                yield f"{key} cannot be used with the task {self.task.file}. Drop it."
        if env.action_repeat > 1 or env.action_low is not None or env.action_high is not None:
            yield (
                "A task cannot use env.action_repeat, env.action_low or env.action_high. Set its "
                "dt, or its inputs' min and max."
            )
        if settings.replay.name == "her":
            yield "replay=her cannot be used with a control task. Drop it."

    def refuse_unsuited(self, settings: Settings) -> None:
        chosen = settings.algo.name
        if not ALGORITHMS[chosen].controls_tasks:
            able = ", ".join(name for name, other in ALGORITHMS.items() if other.controls_tasks)
            raise BadInput(f"algo={chosen} cannot learn a control task. Use one of {able}.")
        unused = UNUSED_BY_TASKS | (UNUSED_BY_SCENARIOS if self.task.kind.follows_scenarios else {})
        for key, default in unused.items():
            if attrgetter(key)(settings) != default:
                raise BadInput(
                    f"{key} has no effect on the task {self.task.file}, whose episodes last its "
                    "duration and are scored by their return. Drop it."
                )
        for name, output in self.task.outputs.items():
            if output.noise and not output.measured:  # `Task.check` must let a stored run have it.
                raise BadInput(f"{self.task.file}: {without_sensor(f'outputs.{name}', 'noise')}")

    @property
    def has_gradients(self) -> bool:
        return self.task.kind.has_gradients

    @property
    def label(self) -> str:
        return Path(self.env.id).stem

    def time_limit(self) -> int | None:
        return self.task.steps if self.env.dt and self.env.duration else super().time_limit()

    def code_names(self) -> dict[str, list[str]]:
        return {
            "env.plant": [self.task.plant] if ":" in self.task.plant else [],
            "env.output": [self.task.output] if self.task.output else [],
        }

    def folder(self) -> Path | None:
        return search.located(self.env.id).parent

    def binaries(self) -> list[Path]:
        return [self.task.path] if self.task.kind.is_binary else []

    def plant_file(self) -> Path | None:
        file = self.task.kind.file
        return self.task.path / file if file else None
