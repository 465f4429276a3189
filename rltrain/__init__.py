"""A trainer for continuous control. Only the names in `__all__` are public."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.api import evaluate, load_agent, train
    from rltrain.runs.policies import load_policy
    from rltrain.support.errors import BadInput, RunFailed

__version__ = "0.1.0"
__all__ = ["BadInput", "RunFailed", "evaluate", "load_agent", "load_policy", "train"]

_NEEDS_WSL = (
    "Windows lacks the processes and signals that rltrain needs. Use WSL: run `wsl --install` in "
    "PowerShell, and install rltrain in the Linux that it starts."
)
_HOMES = {
    "BadInput": "rltrain.support.errors",
    "RunFailed": "rltrain.support.errors",
    "evaluate": "rltrain.api",
    "load_agent": "rltrain.api",
    "load_policy": "rltrain.runs.policies",
    "train": "rltrain.api",
}


def __getattr__(name: str) -> Any:
    # Late imports keep `rltrain --help` from waiting for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'rltrain' has no attribute {name!r}")
    if sys.platform == "win32" and _HOMES[name] == "rltrain.api":
        raise __getattr__("BadInput")(_NEEDS_WSL)
    return getattr(import_module(_HOMES[name]), name)
