"""The four kinds of plant that a task file may name, and how each is found and opened.

`kind_of` is the only place that tells the kinds apart. Other code reads a property of the task's
`Kind`, or calls its `Model`. The models are imported late, since they need SciPy and LLVM, and
settings are checked without those.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rltrain.config.schema import Env
from rltrain.support import imports
from rltrain.support.errors import BadInput, suggest

if TYPE_CHECKING:
    from rltrain.control.models.base import Model
    from rltrain.control.task import Task

MODEL_FILE = "model.json"  # The folder of a fitted model holds this file.
NEEDS_ENTRIES = (
    "is a Gymnasium environment, so each output needs its place in the observation, as in "
    "{at: 0, setpoint: {at: 1}}."
)


class Kind(NamedTuple):
    """All that is known of a kind of plant before the plant is opened."""

    # `find` refuses a plant that is not there, without running it.
    find: Callable[["Task"], object]
    # `open` takes the task, the settings' `env`, and whether the model is for training.
    open: Callable[["Task", Env, bool], "Model"]
    # A task file must have the required keys, and must not have the unused ones.
    required_keys: tuple[str, ...] = ("dt", "duration")
    unused_keys: tuple[str, ...] = ()
    unused_settings: tuple[str, ...] = ("env.kwargs", "env.train_kwargs", "env.max_episode_steps")
    # This is False for a plant that sets its own setpoints and loads, and ends its own episodes.
    follows_scenarios: bool = True
    has_gradients: bool = False
    # A test of settling may make the disturbances this many times as large as the task file does.
    overload: float = 3
    # If a file defines the plant, this is its path from `Task.path`.
    file: str | None = None
    is_binary: bool = False  # That file holds compiled code, which runs when the plant is opened.
    reservation: str = ""  # A verdict ends with this sentence, which starts with a space.
    advice: str = ""  # So does a verdict of failure.


def kind_of(plant: str, names_entries: bool) -> Kind:
    """Picks the kind without importing the user's code.

    `names_entries` says whether an output has `at`, its place in an observation.
    """
    if names_entries:
        return GYMNASIUM
    if plant.lower().endswith(".fmu"):
        return FMU
    return PYTHON if ":" in plant else FITTED


def _find_python(task: "Task") -> Any:
    """Returns the function, or the system of python-control or SciPy, that the task names."""
    import gymnasium as gym

    from rltrain.control.models import linear

    module_name, attribute = imports.split(task.plant)
    module = imports.import_module(module_name, "plant")
    found = getattr(module, attribute, None)
    if attribute in gym.registry or (isinstance(found, type) and issubclass(found, gym.Env)):
        raise BadInput(f"{task.plant} {NEEDS_ENTRIES}")
    if not hasattr(module, attribute):
        hint = suggest(attribute, (key for key in vars(module) if not key.startswith("_")))
        raise BadInput(f"plant: {module_name} has no function or system {attribute}. {hint}")
    if not (callable(found) or linear.is_system(found)):
        raise BadInput(
            f"plant: {task.plant} is a {type(found).__name__}. Name a function f(t, x, u, params), "
            "or a system such as control.tf(num, den) or control.ss(A, B, C, D)."
        )
    return found


def _find_path(task: "Task") -> None:
    if not task.path.exists():
        raise BadInput(f"{task.file}: there is no {task.path}. Paths are relative to that file.")


def _find_gymnasium(task: "Task") -> object:
    from rltrain.envs.registry import load

    return load(task.plant)


def _open_python(task: "Task", settings: Env, training: bool) -> "Model":
    from rltrain.control.models import linear
    from rltrain.control.models.ode import Equations

    found = _find_python(task)
    if linear.is_system(found):
        return linear.model_of(found, task)
    output = imports.locate(task.output, "output") if task.output else None
    return Equations(task, found, output)


def _open_fmu(task: "Task", settings: Env, training: bool) -> "Model":
    from rltrain.control.models.fmu import Fmu

    return Fmu(task)


def _open_fitted(task: "Task", settings: Env, training: bool) -> "Model":
    import gymnasium as gym

    from rltrain.control.models.fitted import Fitted

    if task.plant in gym.registry:  # An id such as Pendulum-v1 looks like a folder's name.
        raise BadInput(f"{task.plant} {NEEDS_ENTRIES}")
    return Fitted(task)


def _open_gymnasium(task: "Task", settings: Env, training: bool) -> "Model":
    from rltrain.control.models.gym import GymModel

    return GymModel(task, settings, training)


PYTHON = Kind(find=_find_python, open=_open_python, has_gradients=True)
FMU = Kind(
    find=_find_path,
    open=_open_fmu,
    unused_keys=(
        "max_step",
        "output",
    ),
    overload=1,  # An FMU may crash beyond the ranges that the task file gives.
    file=".",
    is_binary=True,
)
FITTED = Kind(
    find=_find_path,
    open=_open_fitted,
    required_keys=("duration",),
    unused_keys=("max_step", "output", "states", "parameters"),
    has_gradients=True,
    file=MODEL_FILE,
    reservation=" This verdict rests on a model that is fitted to a log, not on the plant itself.",
    advice=" If only a part of the ensemble fails, log larger steps for longer, and fit again.",
)
GYMNASIUM = Kind(
    find=_find_gymnasium,
    open=_open_gymnasium,
    required_keys=(),
    unused_keys=("max_step", "output", "states", "parameters", "disturbances"),
    unused_settings=(),
    follows_scenarios=False,
)
