"""Train DDPG, TD3 and TD7. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.cli.train import train
    from rltrain.errors import BadInput, RunFailed
    from rltrain.policy import load_policy

__version__ = "0.1.0"
__all__ = ["BadInput", "RunFailed", "load_policy", "train"]

_HOMES = {
    "BadInput": "rltrain.errors",
    "RunFailed": "rltrain.errors",
    "load_policy": "rltrain.policy",
    "train": "rltrain.cli.train",
}


def __getattr__(name: str) -> Any:
    # Late imports keep `rltrain --help` from waiting for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'rltrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
