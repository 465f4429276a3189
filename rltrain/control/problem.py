"""A control task as the rest of rltrain sees it. Every way into control/ starts here."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

from rltrain.config.algorithms import ALGORITHMS, FOR_MODELS
from rltrain.config.problems import Defaults, Problem
from rltrain.config.schema import Settings
from rltrain.control.task import MODEL_FILE, PID, Task, kind_of
from rltrain.support.errors import BadInput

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
FOR_GYMNASIUM = ("env.kwargs", "env.train_kwargs", "env.max_episode_steps")
# Steps are cheap where rltrain simulates the plant, so an agent that explores gets many.
SIMULATED_ENVS = 16
SIMULATED_STEPS = 400_000


class TaskProblem(Problem):
    PARTS: ClassVar[dict[str, str]] = {
        "source": "rltrain.control.environment:TaskSource",
        "wiring": "rltrain.control.training:TaskWiring",
        "verdict": "rltrain.control.review:TaskVerdict",
        "findings": "rltrain.control.review:TaskFindings",
    }
    UNUSED_KEYS = ()
    baseline = PID
    starts_trained = True

    @cached_property
    def task(self) -> Task:
        return Task.of(self.env)

    @classmethod
    def defaults(cls, env: Mapping[str, Any]) -> Defaults:
        outputs = env["outputs"].values() if isinstance(env.get("outputs"), dict) else ()
        names_entries = any(isinstance(output, dict) and "at" in output for output in outputs)
        kind = kind_of(str(env["plant"]), names_entries)
        is_simulated = kind != "gymnasium"
        return Defaults(
            algo=FOR_MODELS if kind in ("python", "fitted") else None,
            preset="task",
            reason="the default for a task file",
            num_envs=SIMULATED_ENVS if is_simulated else None,
            steps=SIMULATED_STEPS if is_simulated else None,
        )

    def conflicts(self, settings: Settings) -> Iterator[str]:
        env = self.env
        self.task.check()
        for key in NOT_FOR_TASKS + (() if self.task.kind == "gymnasium" else FOR_GYMNASIUM):
            if attrgetter(key)(settings) not in (None, False, [], {}):
                yield f"{key} cannot be used with the task {self.task.file}. Drop it."
        if env.action_repeat > 1 or env.action_low is not None or env.action_high is not None:
            yield "A task has dt, min and max in place of env.action_repeat and actions' bounds."
        if settings.replay.name == "her":
            yield "replay=her cannot be used with a control task. Drop it."

    def refuse_unsuited(self, settings: Settings) -> None:
        name = settings.algo.name
        if not ALGORITHMS[name].controls_tasks:
            able = ", ".join(name for name, other in ALGORITHMS.items() if other.controls_tasks)
            raise BadInput(f"algo={name} cannot learn a control task. Use one of {able}.")

    @property
    def has_gradients(self) -> bool:
        return self.task.kind in ("python", "fitted")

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

    def module_folders(self) -> list[Path]:
        return [self.task.folder]

    def binaries(self) -> list[Path]:
        return [self.task.path] if self.task.kind == "fmu" else []

    def checksums(self) -> dict[str, bytes]:
        if self.task.kind not in ("fmu", "fitted"):
            return {}
        file = self.task.path / MODEL_FILE if self.task.kind == "fitted" else self.task.path
        try:
            return {"the plant": f"# {hashlib.sha256(file.read_bytes()).hexdigest()}".encode()}
        except OSError:  # Opening the plant will say that the file is missing.
            return {}
