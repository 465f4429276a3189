"""Writes a policy as one C99 file and its header.

What whoever deploys a policy must know, for the terminal and for the C header.

Compiles exported C, and compares what it does with the policy.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from torch import nn

from rltrain.agents.xqc import with_norms_folded
from rltrain.config.schema import Settings
from rltrain.control import export as export_c
from rltrain.control.controller import TaskPolicy
from rltrain.export.c_network import Network, literal
from rltrain.export.check import verify
from rltrain.policy.policy import Policy
from rltrain.support import files
from rltrain.support.errors import BadInput, RunFailed
from rltrain.support.files import make_folder, replacing

EPISODES = 5
EMPTY_PROGRAM = "int main(void) { return 0; }\n"


def check(policy: Policy, source: str, header: tuple[str, str], main: str) -> float | None:
    """The difference from the policy, or None if no compiler makes programs that run here.

    `header` is that file's name and text, and `main` is C that plays an episode.
    """
    if not (compilers := _compilers()):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, header[0]).write_text(header[1])
        program = Path(scratch, "check")
        try:
            _compile(compilers[0], source, program, "-c")
            # The first may be a board's compiler, whose programs do not run on this machine.
            compiler = next((c for c in compilers if _runs_here(c, program)), None)
            if compiler is None:
                return None
            _compile(compiler, source + main, program, "-lm")
            return verify(policy, lambda given: _play(program, given), EPISODES, "C code")
        except (OSError, subprocess.CalledProcessError) as error:
            raise RunFailed(
                f"The C code failed to compile or to run, so it was not written: {_cause(error)}\n"
                "Name a working C99 compiler in the variable CC, or export ONNX."
            ) from None


def _compilers() -> list[list[str]]:
    """Their commands, with the user's choice first."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BadInput(f"The variable CC is no command ({error}). Mend it, or unset it.") from None
    installed = [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    return [chosen, *installed] if chosen else installed


def _compile(compiler: list[str], text: str, to: Path, flag: str) -> None:
    to.with_suffix(".c").write_text(text)
    _run([*compiler, "-std=c99", to.with_suffix(".c"), "-o", to, flag])


def _runs_here(compiler: list[str], program: Path) -> bool:
    try:
        _compile(compiler, EMPTY_PROGRAM, program, "-lm")
        _run([program])
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def _play(program: Path, observations: np.ndarray) -> np.ndarray:
    episodes = (_run([program], rows.tobytes()) for rows in observations.swapaxes(0, 1))
    actions = [np.frombuffer(data, np.float32) for data in episodes]
    return np.reshape(actions, (EPISODES, len(observations), -1)).swapaxes(0, 1)


def _run(command: list[Any], given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout


def _cause(error: OSError | subprocess.CalledProcessError) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}"
    said = error.stderr.decode(errors="replace").strip().splitlines()
    ended = f"{Path(error.cmd[0]).name} ended with code {error.returncode}."
    return "\n".join([ended, *said[:5]])


def usage_notes(policy: Policy, most_entries: int | None = None) -> list[str]:
    """A line for each fact. At most `most_entries` of the constant entries are named."""
    assert policy.usage is not None
    repeat, dt, wrappers = policy.usage
    if dt is None:
        notes = ["dt is not known: call the policy at the rate at which it was trained."]
    else:
        notes = [f"dt = {dt:.7g}: call the policy at this interval, in the plant's unit of time."]
    steps = "step" if repeat == 1 else "steps"
    if isinstance(policy, TaskPolicy):
        return [*notes, *_pid_notes(policy, dt or 1.0)]
    notes.append(f"action_repeat = {repeat}: hold each action for {repeat} {steps} of the plant.")
    if parts := policy.actions.part_names():
        notes.append(f"The action is flat, in this order: {', '.join(parts)}.")
    if wrappers:
        notes.append(f"Not included, so apply them yourself: the wrappers {', '.join(wrappers)}.")
    if entries := list(policy.constant_entries().items()):
        named = entries[:most_entries]
        notes.append("These never varied in training, so the policy has learnt no other value:")
        notes += [f"  {name} = {value:.7g}" for name, value in named]
        if len(named) < len(entries):
            notes.append(f"  and {len(entries) - len(named):,} more, which the export lists")
    return notes


def _pid_notes(policy: TaskPolicy, dt: float) -> list[str]:
    """Each loop's main gains, in the plant's units."""
    loop, pid = policy.law, policy.law.pid
    notes = [f"The observation is {', '.join(loop.observation_names)}."]
    for j, name in enumerate(loop.input_names):
        k = int(abs(pid.kp[:, j]).argmax())
        i, kp, goal = int(abs(pid.estimate[:, k]).argmax()), pid.kp[k, j], loop.sensors + k
        notes.append(
            f"{name} follows {loop.observation_names[goal]} with Kp = "
            f"{kp * policy.actions.radius[j] / loop.width[goal]:.4g}, Ti = "
            f"{dt * kp / pid.ki[k, j]:.4g}, Td = {dt * pid.kd[i, j] / kp / pid.estimate[i, k]:.4g} "
            f"and a setpoint weight of {1 - pid.kw[k, j] / kp:.2g}."
        )
        if not policy.is_pid:
            most = loop.authority[j] * policy.actions.radius[j]
            notes[-1] += f" The network corrects it by {most:.3g} at most."
    return notes


class Costs(NamedTuple):
    """In bytes, but for the last."""

    constants: int
    state: int
    stack: int
    multiplications: int


class Written(NamedTuple):
    prefix: str  # of the names in the header
    costs: Costs
    difference: float | None  # from the policy, as a share of the action range; None if unchecked


def export(policy: Policy, to: Path, settings: Settings) -> Written:
    header = to.with_suffix(".h")
    _refuse_other_actors(policy)
    files.refuse_to_overwrite([to, header])
    history, actions, prefix = policy.memory, policy.actions, _prefix(to.stem)
    task = policy if isinstance(policy, TaskPolicy) else None
    actor = nn.Identity() if task and task.is_pid else with_norms_folded(policy.network)
    network = Network(actor, history.size)
    low, high = actions.float32_bounds()
    bounds = {"centre": actions.centre, "radius": actions.radius, "low": low, "high": high}
    constants = network.constants | {f"action_{k}": v.tolist() for k, v in bounds.items()}
    costs = Costs(
        4 * sum(map(len, constants.values())),
        4 * ((history.size if history.length else 0) + actions.size + 2),
        4 * (history.size + sum(network.arrays.values())),
        network.multiplications + actions.size,
    )
    if task:
        constants |= export_c.constants(task)
        costs = Costs(4 * sum(map(len, constants.values())), *export_c.costs(task, network))
    values: dict[str, Any] = {
        "policy": policy,
        "prefix": prefix,
        "costs": costs,
        "seal": files.BLANK_SEAL,
        "notes": usage_notes(policy),
        "network": network,
        "constants": constants,
        "bounds": list(zip(low, high, strict=True)),
    }
    for key in ("observation", "action"):  # a log's columns are all that its user knows them by
        names = getattr(settings.data, key) or []
        values[f"{key}_names"] = list(map(str, names if isinstance(names, list) else [names]))
    values["task"] = settings.env.id if settings.env.exists else str(settings.data.path)
    kind, values = ("loop", values | export_c.FOR_TEMPLATES) if task else ("policy", values)
    declarations = _render(f"{kind}.h.jinja", values)
    # C has no way to escape a character in an #include, so an odd name gets the header's text.
    is_plain = re.fullmatch(r"[A-Za-z0-9_. +-]+", header.name)
    include = f'#include "{header.name}"' if is_plain else declarations
    source = _render(f"{kind}.c.jinja", values | {"include": include})
    main = _render("check.c.jinja", values)
    difference = check(policy, source, (header.name, declarations), main)
    make_folder(to.parent, "to")
    # A full disk must not leave one policy's source beside another's header.
    with replacing(to) as new_source, replacing(header) as new_header:
        new_source.write_bytes(files.sealed(source.encode()))
        new_header.write_bytes(files.sealed(declarations.encode()))
    return Written(prefix, costs, difference)


def _refuse_other_actors(policy: Policy) -> None:
    if policy.picture:
        name = policy.settings["algo"]["name"]
        raise BadInput(
            f"C export does not cover algo={name}'s convolutions. Use ONNX: to=policy.onnx."
        )
    if policy.settings["network"]["actor"]:
        raise BadInput(
            "C export covers rltrain's own actors, and this run uses your network.actor. "
            "Export it as ONNX: to=policy.onnx."
        )


def _prefix(stem: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def _render(template: str, values: dict[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": _in_a_comment, "numbers": _numbers, "literal": literal}
    return templates.get_template(template).render(values)


def _in_a_comment(text: str) -> str:
    """One line of ASCII that can neither end the comment, nor start one, nor form a trigraph."""
    return json.dumps(text)[1:-1].replace("*", r"\x2a").replace("?", r"\x3f")


def _numbers(values: list[float]) -> str:
    rows = (", ".join(map(literal, values[i : i + 6])) for i in range(0, len(values), 6))
    return textwrap.indent(",\n".join(rows), "    ")
