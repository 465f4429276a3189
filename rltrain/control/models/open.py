"""Opens the plant that a task names."""

from typing import Any

import gymnasium as gym

from rltrain.config.schema import Env
from rltrain.control.models import linear
from rltrain.control.models.base import Model
from rltrain.control.models.fitted import Fitted
from rltrain.control.models.fmu import Fmu
from rltrain.control.models.gym import GymModel
from rltrain.control.models.ode import Equations
from rltrain.control.task import Task
from rltrain.envs.registry import load
from rltrain.support import imports
from rltrain.support.errors import BadInput, suggest

NEEDS_ENTRIES = (
    "is a Gymnasium environment, so each output needs its place in the observation, as in "
    "{at: 0, setpoint: {at: 1}}."
)


def open_model(settings: Env, training: bool) -> Model:
    """Its `task` has everything filled in."""
    task = Task.of(settings)
    imports.search(task.folder)
    if task.kind == "gymnasium":
        return GymModel(task, settings, training)
    if task.kind == "fmu":
        return Fmu(task)
    if task.plant in gym.registry:
        raise BadInput(f"{task.plant} {NEEDS_ENTRIES}")
    if task.kind == "fitted":
        return Fitted(task)
    if linear.is_system(found := _find(task.plant)):
        return linear.model_of(found, task)
    return Equations(task, found, imports.locate(task.output, "output") if task.output else None)


def check(settings: Env) -> None:
    """Refuses a plant that cannot be found, without running it."""
    task = Task.of(settings)
    imports.search(task.folder)
    if task.kind == "gymnasium":
        load(task.plant)
    elif task.kind == "python":
        _find(task.plant)
    elif not task.path.exists():
        raise BadInput(f"{task.file}: there is no {task.path}. Its path counts from the task file.")


def _find(name: str) -> Any:
    module_name, attribute = imports.split(name)
    module = imports.import_module(module_name, "plant")
    found = getattr(module, attribute, None)
    if attribute in gym.registry or (isinstance(found, type) and issubclass(found, gym.Env)):
        raise BadInput(f"{name} {NEEDS_ENTRIES}")
    if not (callable(found) or linear.is_system(found)):
        hint = suggest(attribute, (key for key in vars(module) if not key.startswith("_")))
        raise BadInput(f"plant: {module_name} has no function or system {attribute}. {hint}")
    return found
