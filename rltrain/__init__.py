"""A trainer for continuous control. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.api import evaluate, train
    from rltrain.runs.policies import load_policy
    from rltrain.support.errors import BadInput, RunFailed

__version__ = "0.1.0"
__all__ = ["BadInput", "RunFailed", "evaluate", "load_policy", "train"]

_HOMES = {
    "BadInput": "rltrain.support.errors",
    "RunFailed": "rltrain.support.errors",
    "evaluate": "rltrain.api",
    "load_policy": "rltrain.runs.policies",
    "train": "rltrain.api",
}


def __getattr__(name: str) -> Any:
    # Late imports keep `rltrain --help` from waiting for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'rltrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
