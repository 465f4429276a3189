"""What a run's summary says of the code that made it."""

import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import rltrain

# Packages that may not be imported yet, or that go by another name when they are.
ALWAYS = ("torch", "numpy", "gymnasium", "mujoco", "llvmlite", "hydra-core")
OWN = {"rltrain": rltrain.__version__, "python": platform.python_version()}


def versions() -> dict[str, str]:
    """Of every package that has been imported by now, the simulator's included."""
    imported = {name for name in list(sys.modules) if name.isidentifier()} - sys.stdlib_module_names
    every = {package: version_of(package) for package in (*OWN, *ALWAYS, *sorted(imported))}
    return {package: version for package, version in every.items() if version}


@cache
def version_of(package: str) -> str | None:
    if package in OWN:
        return OWN[package]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def git(earlier: dict[str, Any] | None) -> dict[str, Any] | None:
    """Of the repository that holds the current folder. `earlier` is what a resumed run had."""
    try:
        commit = _git("rev-parse", "--verify", "HEAD")
        is_dirty = bool(_git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, subprocess.SubprocessError):
        return earlier
    before = [*earlier["earlier_commits"], earlier["commit"]] if earlier else []
    others = [other for other in dict.fromkeys(before) if other != commit]
    return {"commit": commit, "dirty": is_dirty, "earlier_commits": others}


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    options: Any = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
    return subprocess.run(command, check=True, timeout=10, **options).stdout.strip()
