"""Takes in the evaluations.npz files that Stable-Baselines3's EvalCallback writes, as rivals."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from rltrain.report.groups import Curve, Group, LeftOut
from rltrain.runs.folder import folders_under
from rltrain.support.errors import BadInput

FILE = "evaluations.npz"


def add_rivals(
    environments: dict[str, list[Group]], folders: Sequence[Path], at: int | None
) -> list[LeftOut]:
    """Adds the files under the folders to the groups, and returns those that cannot be used."""
    left_out = []
    for top, path in folders_under(folders):
        if not (path / FILE).is_file():
            continue
        try:
            steps, values = _read(path / FILE, at)
            name = _environment(path, environments)
        except BadInput as error:
            left_out.append(LeftOut(path, "unusable", str(error)))
            continue
        groups = environments[name]
        label = _label(top, path, groups[0])
        group = next((g for g in groups if g.label == label and not g.config), None)
        if group is None:
            group = Group({}, label=label, at=at, is_fresh=groups[0].is_fresh)
            groups.append(group)
        curve = Curve(seed=len(group.curves), steps=steps, time=steps * np.nan, values=values)
        group.curves.append(curve)
    return left_out


def _read(file: Path, at: int | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(file) as arrays:
            steps = arrays["timesteps"].astype(float)
            values = arrays["results"].mean(axis=1)
        # This line also raises if the arrays are empty or differ in length.
        first, last = np.column_stack([steps, values])[[0, -1], 0]
    except (OSError, ValueError, LookupError, EOFError, BadZipFile) as error:
        raise BadInput(f"Its {FILE} cannot be read ({error}).") from None
    if at and not first <= at <= last:
        raise BadInput(f"Its curve runs from step {first:,.0f} to {last:,.0f}.")
    return steps, values


def _plain_id(group: Group) -> str:
    """Returns the environment's id as RL Zoo writes it in a path."""
    return group.config["env.id"].rpartition(":")[2].replace("/", "-")


def _environment(path: Path, environments: dict[str, list[Group]]) -> str:
    """Returns the environment that the path names, since the file itself names none."""
    ids = {name: _plain_id(groups[0]) for name, groups in environments.items()}
    inside = [name for name, plain in ids.items() if plain in str(path.resolve())]
    # An id does not count if it is only a part of a longer id in the path.
    named = [a for a in inside if not any(ids[a] != ids[b] and ids[a] in ids[b] for b in inside)]
    if len(named) > 1:
        raise BadInput(
            f"Its path fits each of {'; '.join(named)}. Report on one environment at a time."
        )
    if not named:
        raise BadInput(f"Its path must name one of the environments: {', '.join(ids.values())}.")
    return named[0]


def _label(top: Path, path: Path, beside: Group) -> str:
    """Names a run after the folder above its own, as in RL Zoo's logs/sac/Pendulum-v1_1."""
    above = (top.resolve() / path.relative_to(top)).parents
    return "SB3 " + next(folder.name for folder in above if _plain_id(beside) not in folder.name)
