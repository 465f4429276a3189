"""Shows a run's episodes and evaluations to the user's `callbacks`, which may log and stop.

A call waits in a queue until the loop has time for it, and leaves the queue once it has returned.
The queue is saved with the run, so a call that raises is made again after a resume.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.config.schema import Settings
from rltrain.envs.base import Outcome
from rltrain.envs.isolation import Boundary
from rltrain.replay.transitions import Steps
from rltrain.runs.folder import RunFolder
from rltrain.runs.sinks import Sink
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput
from rltrain.support.imports import instantiate

METHODS = ("on_episode", "on_evaluation")


class RunView:
    """The `run` that a callback is given."""

    def __init__(self, steps: int, folder: Path, agent: Any) -> None:
        self.steps = steps
        self.folder = folder
        self.agent = agent
        self._logged: list[tuple[str, float]] = []
        self._is_stopped = False

    def log(self, name: str, value: float) -> None:
        """Adds a point to the curve of this name, at this step."""
        self._logged.append((str(name), float(value)))

    def stop(self) -> None:
        """Ends the run here as finished, with a last evaluation."""
        self._is_stopped = True


class Callbacks:
    """The user's callbacks. Each is known by its class and its arguments, as one text."""

    def __init__(self, settings: Settings, agent: Any, warn: Callable[[str], None]) -> None:
        self.seed = settings.seed
        self.agent = agent
        self.warn = warn
        # The boundary keeps their random draws and their modes from changing the run.
        self.boundary = Boundary({})
        self.boundary.seed(derive(self.seed, "callbacks"))
        try:
            self.instances = dict(self.boundary.call(_build, item) for item in settings.callbacks)
        finally:
            self.boundary.release()
        self.waiting: deque[tuple[str, str, dict[str, Any]]] = deque()
        self.stopped_by: str | None = None

    def refuse_idle(self, has_episodes: bool, has_evaluations: bool) -> None:
        """Refuses a callback that this run would never call."""
        called = [m for m, on in zip(METHODS, (has_episodes, has_evaluations), strict=True) if on]
        for name, instance in self.instances.items():
            if not any(hasattr(instance, method) for method in called):
                raise BadInput(
                    f"callbacks: this run would never call {name}. Give it on_episode(run, "
                    "episode) if the run plays episodes, or on_evaluation(run, result) if it has "
                    "eval.episodes."
                )

    def note_episodes(self, steps: Steps, outcome: Outcome) -> None:
        """Queues the episodes that this step has ended. One that failed does not count."""
        for i in (outcome.terminated | outcome.truncated).nonzero()[0].tolist():
            episode = {
                "return": float(steps.total[i]),
                "length": int(steps.length[i]),
                "terminated": bool(outcome.terminated[i]),
                "success": outcome.success[i],
                "info": outcome.infos.of(i),
            }
            self.note("on_episode", episode)

    def note(self, method: str, argument: dict[str, Any]) -> None:
        for name, instance in self.instances.items():
            if hasattr(instance, method):
                self.waiting.append((name, method, argument))

    def call(self, steps: int, folder: RunFolder, sinks: Sink) -> None:
        """Makes the calls that wait. Values that they log under one name are averaged."""
        logged = defaultdict(list)
        self.boundary.seed(derive(self.seed, "callbacks", steps))
        try:
            while self.waiting:
                name, method, argument = self.waiting[0]
                view = RunView(steps, folder.path, self.agent)
                self.boundary.call(getattr(self.instances[name], method), view, dict(argument))
                self.waiting.popleft()
                for tag, value in view._logged:
                    logged[tag].append(value)
                if view._is_stopped:
                    self.stopped_by = name
        finally:
            self.boundary.release()
            if logged:
                sinks.scalars(steps, {tag: fmean(values) for tag, values in logged.items()})

    def state_dict(self) -> dict[str, Any]:
        attributes = {}
        for name, instance in self.instances.items():
            own = getattr(instance, "__dict__", {})
            attributes[name] = {key: _as_data(v) for key, v in own.items() if _is_data(v)}
        waiting = [[name, method, _as_data(argument)] for name, method, argument in self.waiting]
        return {"attributes": attributes, "waiting": waiting, "stopped_by": self.stopped_by}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A callback that is new, or has other arguments, starts afresh."""
        state = copy.deepcopy(state)  # Its tensors map the checkpoint's file.
        for name in self.instances.keys() & state["attributes"].keys():
            saved = state["attributes"][name]
            own = getattr(self.instances[name], "__dict__", {})
            lost = sorted(own.keys() - saved.keys())
            if lost:
                self.warn(
                    f"These attributes of {name} are not plain data, and so are not restored: "
                    f"{', '.join(lost)}."
                )
            own |= {key: _like(own.get(key), value) for key, value in saved.items()}
        for name, method, argument in state["waiting"]:
            if hasattr(self.instances.get(name), method):
                self.waiting.append((name, method, argument))
        self.stopped_by = state["stopped_by"] if state["stopped_by"] in self.instances else None


def _build(item: str | dict[str, Any]) -> tuple[str, Any]:
    """Returns a callback's name and its instance."""
    spec = {"_target_": item} if isinstance(item, str) else item
    instance = instantiate(spec, "callbacks")
    for method in dir(type(instance)):
        if method.startswith("on_") and method not in METHODS:
            raise BadInput(
                f"callbacks: nothing calls {spec['_target_']}.{method}. Rename it: the methods "
                "are on_episode(run, episode) and on_evaluation(run, result)."
            )
    arguments = ", ".join(f"{key}={spec[key]!r}" for key in sorted(spec) if key != "_target_")
    return spec["_target_"] + (f"({arguments})" if arguments else ""), instance


def _is_data(value: Any) -> bool:
    """Returns whether a checkpoint can hold the value."""
    if isinstance(value, Mapping):
        has_plain_keys = all(isinstance(key, str | int | float) for key in value)
        return has_plain_keys and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple | deque):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str | Tensor)


def _as_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_as_data(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _like(fresh: Any, saved: Any) -> Any:
    """Returns saved data in the kind of container that the callback's `__init__` has made."""
    if isinstance(fresh, deque) and isinstance(saved, list):
        return deque(saved, fresh.maxlen)
    if isinstance(fresh, dict) and isinstance(saved, dict):  # It may be a defaultdict or a Counter.
        fresh.clear()
        fresh.update(saved)
        return fresh
    return tuple(saved) if type(fresh) is tuple and isinstance(saved, list) else saved
