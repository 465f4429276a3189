"""Finds what has changed since a policy was trained: the code that it is played on, or its task."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.config.overrides import apply
from rltrain.config.problems import problem_of
from rltrain.config.schema import TASK_KEYS, TASK_SECTIONS, Settings
from rltrain.config.sources import read_task
from rltrain.config.stored import UNSET, dotted, is_among
from rltrain.runs import origin, provenance
from rltrain.runs.folder import RunFolder
from rltrain.runs.trust import PLAYED
from rltrain.support.errors import BadInput

ORDERED = ("states", "inputs", "outputs", "disturbances")  # A plant gets these by position.
SHIPPED_KEYS = ("plant", "output", "dt", "inputs", "outputs")  # A controller is made of these.
Definition = ast.FunctionDef | ast.ClassDef


def in_code(folder: RunFolder, settings: Settings, step: float) -> str | None:
    """Returns a sentence, without its full stop, if the policy of this step met other code."""
    pairs = provenance.compare(folder, settings, (*PLAYED, "network.actor"), before=step)
    edited = [str(pair.file) for pair in pairs if _does_otherwise(pair)]
    edited += map(str, origin.edited_data(folder))
    if not edited:
        return None
    what = "The plant" if problem_of(settings.env).folder() else "The code"
    return f"{what} has changed since training, in {', '.join(edited)}"


def in_task(folder: RunFolder, settings: Settings) -> str | None:
    """Returns such a sentence if the task file no longer says what the run was trained for."""
    return _in_task(folder, settings, _task_changes(folder, settings))


def notices(folder: RunFolder, settings: Settings, step: float, is_typed: bool) -> Iterator[str]:
    """Yields what an evaluation must say. `is_typed` says that the command has its own env=."""
    code = in_code(folder, settings, step)
    if code:
        yield f"{code}. These figures are for the new version."
    task = in_task(folder, settings)
    if task and is_typed:
        yield f"{task}. These figures are for the new task."
    elif task:
        file = problem_of(settings.env).task_file()
        yield f"{task}. These figures are for the old task. For the new task, add env={file}."


def refuse_outdated(
    folder: RunFolder, settings: Settings, step: float, overrides: Sequence[str]
) -> None:
    """Refuses to export a policy that was made for another plant or other bounds."""
    config = folder.read_config()
    for override in overrides:
        if apply(config, [override]) != config:
            raise BadInput(
                f"{override} is not what the run was trained with. To use that value, train again."
            )
    changes = _task_changes(folder, settings, overrides)
    remedy = "Train again on the new file, or undo the change."
    if not _has_copy(folder):  # Any difference may be an override, so only grave ones count.
        changes = {key: text for key, text in changes.items() if is_among(key, SHIPPED_KEYS)}
        remedy += " If the run was trained with overrides of these keys, repeat them: env.KEY=X."
    task = _in_task(folder, settings, changes)
    if task:
        raise BadInput(f"{task}, and the controller would keep the old values. {remedy}")
    code = in_code(folder, settings, step)
    if code:
        raise BadInput(
            f"{code}, and the policy was made for the old version. Train again, or undo the "
            f"change: {folder.code} has a copy of each source file."
        )


def _task_changes(
    folder: RunFolder, settings: Settings, overrides: Sequence[str] = ()
) -> dict[str, str]:
    """Describes each key that the task file now gives another value than the run has.

    A key that was overridden in training is no change. Only the run's copy of the task file shows
    which those are, so for a run without one the user may repeat the `overrides`.
    """
    file = problem_of(settings.env).task_file()
    env = folder.read_config()["env"]
    if not (file and file.is_file() and file.name == Path(env["id"]).name):
        return {}
    try:
        now = _flat(apply({"env": read_task(str(file))}, overrides)["env"])
    except BadInput as error:
        return {"plant": f"it cannot be read: {error}"}
    trained = _flat(env)
    if _has_copy(folder):
        then = _flat(read_task(str(folder.code / origin.TASK_COPY)))
    else:
        then = _flat({key: env[key] for key in (*TASK_KEYS, *TASK_SECTIONS)})
        then |= {key: value for key, value in now.items() if "${" in str(value)}
    return {
        key: f"{key}: {trained.get(key, UNSET)} -> {now.get(key, UNSET)}"
        for key in now | then
        if now.get(key) not in (then.get(key), trained.get(key))
    }


def _in_task(folder: RunFolder, settings: Settings, changes: dict[str, str]) -> str | None:
    if not changes:
        return None
    file = problem_of(settings.env).task_file()
    how = "has changed since" if _has_copy(folder) else "has changed since, or was overridden in,"
    return f"The task file {file} {how} training ({'; '.join(changes.values())})"


def _has_copy(folder: RunFolder) -> bool:
    return (folder.code / origin.TASK_COPY).is_file()


def _flat(env: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in dotted(env).items() if value is not None}
    return values | {section: list(env[section]) for section in ORDERED if env.get(section)}


def _does_otherwise(pair: provenance.Pair) -> bool:
    """Comments, layout, and new functions or classes that the old code never names do nothing."""
    if not pair.differs or pair.module == provenance.PLANT:
        return pair.differs
    with suppress(SyntaxError, ValueError):
        old = ast.parse(pair.copy)
        new = ast.parse(pair.source)
        named = {node.id for node in ast.walk(old) if isinstance(node, ast.Name)}
        named |= {node.name for node in old.body if isinstance(node, Definition)}
        named |= {node.asname or node.name for node in ast.walk(old) if isinstance(node, ast.alias)}
        new.body = [node for node in new.body if not _is_addition(node, named)]
        return ast.dump(old) != ast.dump(new)
    return True


def _is_addition(node: ast.stmt, named: set[str]) -> bool:
    return isinstance(node, Definition) and not node.decorator_list and node.name not in named
