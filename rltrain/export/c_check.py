"""Compiles exported C, and compares what it does with the policy."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.controllers.policy import Policy
from rltrain.export.check import verify
from rltrain.support.errors import BadInput, RunFailed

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
