"""Writes a policy as one C99 file and its header, once the compiled code has acted as it does."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from rltrain.config.schema import Settings
from rltrain.export.c_network import literal
from rltrain.export.deployment import Costs, Deployment
from rltrain.policy.policy import Policy
from rltrain.support import files
from rltrain.support.errors import BadInput, RunFailed

EPISODES = 5  # The check plays so many, and each costs the start of a process.
NUMBERS_PER_LINE = 6  # So many literals fit into 120 columns.
MOST_ERROR_LINES = 5  # A message quotes so many of the compiler's lines.
EMPTY_PROGRAM = "int main(void) { return 0; }\n"


class Written(NamedTuple):
    """What an export has produced."""

    prefix: str  # The names in the header begin with this.
    costs: Costs
    difference: float | None  # This is a share of the action range, or None if nothing was checked.


def export(deployment: Deployment, to: Path, settings: Settings) -> Written:
    """Writes the source to `to`, and the header beside it."""
    policy = deployment.policy
    header = to.with_suffix(".h")
    _refuse_other_actors(policy)
    files.refuse_to_overwrite([to, header])
    prefix = _prefix(to.stem)
    network = deployment.c_network()
    costs = deployment.c_costs(network)
    values = deployment.c_values() | {
        "policy": policy,
        "trained_on": settings.env.id if settings.env.exists else str(settings.data.path),
        "prefix": prefix,
        "costs": costs,
        "seal": files.BLANK_SEAL,
        "notes": deployment.notes(),
        "statement": deployment.statement(),
        "network": network,
        "constants": deployment.c_constants(network),
        "bounds": list(zip(*policy.actions.float32_bounds(), strict=True)),
        # The user of a log knows the entries only by the names of the log's columns.
        "observation_names": _column_names(settings.data.observation),
        "action_names": _column_names(settings.data.action),
    }
    declarations = _render(f"{deployment.C_TEMPLATES}.h.jinja", values)
    # C has no way to escape a character in an #include, so an odd name gets the header's text.
    is_plain = re.fullmatch(r"[A-Za-z0-9_. +-]+", header.name)
    values["include"] = f'#include "{header.name}"' if is_plain else declarations
    source = _render(f"{deployment.C_TEMPLATES}.c.jinja", values)
    main = _render("export/check.c.jinja", values)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, header.name).write_text(declarations)
        difference = _check(deployment, source, main, Path(scratch, "check"))

    files.make_folder(to.parent, "to")
    # A full disk must not leave one policy's source beside another's header.
    with files.replacing(to) as new_source, files.replacing(header) as new_header:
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
    """Returns a C identifier that is made of the file's name."""
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def _column_names(setting: Any) -> list[str]:
    if not setting:
        return []
    return [str(name) for name in setting] if isinstance(setting, list) else [str(setting)]


def _render(template: str, values: dict[str, Any]) -> str:
    """Fills a template, which is named by its path inside the package."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": _in_a_comment, "numbers": _numbers, "literal": literal}
    return templates.get_template(template).render(values)


def _in_a_comment(text: str) -> str:
    """Returns one line of ASCII that can neither end a comment, start one, nor form a trigraph."""
    return json.dumps(text)[1:-1].replace("*", r"\x2a").replace("?", r"\x3f")


def _numbers(values: list[float]) -> str:
    starts = range(0, len(values), NUMBERS_PER_LINE)
    lines = [", ".join(map(literal, values[i : i + NUMBERS_PER_LINE])) for i in starts]
    return textwrap.indent(",\n".join(lines), "    ")


def _check(deployment: Deployment, source: str, main: str, program: Path) -> float | None:
    """Returns the difference from the policy, or None if no compiler makes programs that run here.

    `main` is C that plays an episode, and `program` is a path beside the header.
    """
    compilers = _compilers()
    if not compilers:
        return None
    try:
        _compile(compilers[0], source, program, "-c")
        # The first may be a board's compiler, whose programs do not run on this machine.
        for compiler in compilers:
            if _runs_here(compiler, program):
                _compile(compiler, source + main, program, "-lm")
                return deployment.verify(partial(_play, program), EPISODES, "C code")
    except (OSError, subprocess.CalledProcessError) as error:
        raise RunFailed(
            f"The C code failed to compile or to run, so it was not written: {_cause(error)}\nName "
            "a working C99 compiler in the environment variable CC, or export ONNX."
        ) from None
    return None


def _compilers() -> list[list[str]]:
    """Returns the command of each C compiler, with the user's choice first."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BadInput(
            f"The environment variable CC is not a command ({error}). Fix it, or unset it."
        ) from None
    installed = [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    return [chosen, *installed] if chosen else installed


def _compile(compiler: list[str], text: str, to: Path, flag: str) -> None:
    source = to.with_suffix(".c")
    source.write_text(text)
    _run([*compiler, "-std=c99", source, "-o", to, flag])


def _runs_here(compiler: list[str], program: Path) -> bool:
    try:
        _compile(compiler, EMPTY_PROGRAM, program, "-lm")
        _run([program])
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def _play(program: Path, observations: np.ndarray) -> np.ndarray:
    """Runs the program once for each episode."""
    episodes = []
    for episode in observations.swapaxes(0, 1):
        actions = np.frombuffer(_run([program], episode.tobytes()), np.float32)
        episodes.append(actions.reshape(len(episode), -1))
    return np.stack(episodes, axis=1)


def _run(command: list[Any], given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout


def _cause(error: OSError | subprocess.CalledProcessError) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}"
    ended = f"{Path(error.cmd[0]).name} ended with code {error.returncode}."
    said = error.stderr.decode(errors="replace").strip().splitlines()
    return "\n".join([ended, *said[:MOST_ERROR_LINES]])
