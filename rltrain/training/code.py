"""Which of the user's code a run rests on, and whether that has changed under it."""

import hashlib
import inspect
from contextlib import suppress

from rltrain.config.names import code_names
from rltrain.config.schema import Settings
from rltrain.config.task import MODEL_FILE, Task
from rltrain.plants.finding import CALLER, find_spec
from rltrain.runs import sources
from rltrain.runs.folder import RunFolder
from rltrain.support import imports, own_files
from rltrain.support.errors import BadInput
from rltrain.training.run import Run


def of(run: Run) -> dict[str, bytes]:
    """The source of each of the user's modules that shapes training or its scores."""
    names = code_names(run.settings)
    del names["eval.baseline"]  # it only stands beside the run
    modules = [name.rpartition(":")[0] for name in names.pop("env") + names.pop("env.plant")]
    modules += [imports.split(name)[0] for named in names.values() for name in named]
    if run.plants:  # an id may be registered far from its class
        modules += [
            kind.__module__ for kind in type(run.plants.training.simulator.env.unwrapped).__mro__
        ]
    files = own_files.with_imports(modules)
    return {module: file.read_bytes() for module, file in files.items()} | _given(run.settings)


def changed(folder: RunFolder, settings: Settings) -> list[str]:
    if settings.env.plant:
        imports.search(Task.of(settings.env).folder)
    return sources.changed(folder, _given(settings))


def refuse_changed(folder: RunFolder, settings: Settings) -> None:
    if not (modules := changed(folder, settings)):
        return
    remedy = "give it more steps" if CALLER in _given(settings) else "use rltrain resume"
    raise BadInput(
        f"{folder.path} holds a run made with another version of {', '.join(modules)}, of which "
        f"{folder.code} has a copy. Choose another out=. To go on with the new code, {remedy}."
    )


def _given(settings: Settings) -> dict[str, bytes]:
    """What is no module: a model's checksum, or a class from a script that is edited freely."""
    if settings.env.plant and (task := Task.of(settings.env)).kind in ("fmu", "fitted"):
        file = task.path / MODEL_FILE if task.kind == "fitted" else task.path
        with suppress(OSError):  # opening the plant will say that it is missing
            return {"the plant": f"# {hashlib.sha256(file.read_bytes()).hexdigest()}".encode()}
    if settings.env.id.startswith(f"{CALLER}:"):
        with suppress(OSError, TypeError):  # as in a notebook, whose classes have no source
            creator = find_spec(settings.env.id).entry_point
            return {CALLER: inspect.getsource(creator).encode()} if callable(creator) else {}
    return {}
