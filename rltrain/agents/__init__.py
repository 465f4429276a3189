"""The algorithms, a file for each. base.py says what an algorithm must offer.

The names in `__all__` are public: a user's agent is a subclass of one of them.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.agents.sac import SAC
    from rltrain.agents.td3 import TD3
    from rltrain.agents.td7 import TD7

__all__ = ["SAC", "TD3", "TD7"]


def __getattr__(name: str) -> Any:
    # The import is late, so that importing one algorithm does not import them all.
    if name not in __all__:
        raise AttributeError(f"module 'rltrain.agents' has no attribute {name!r}")
    from rltrain.agents.base import agent_class

    return agent_class(name.lower())
