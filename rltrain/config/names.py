"""The settings that name Python code."""

from typing import Any

from rltrain.config.schema import Settings


def code_names(settings: Settings) -> dict[str, list[str]]:
    """For each such key, what it names: `module:name` or `module.Name`."""
    env, network = settings.env, settings.network
    named: dict[str, list[Any]] = {
        "env": [env.id] if ":" in env.id else [],
        "env.wrappers": env.wrappers,
        "env.train_wrappers": env.train_wrappers,
        "network.actor": [network.actor],
        "network.critic": [network.critic],
        "algo._target_": [settings.algo._target_],
        "eval.baseline": [settings.eval.baseline],
    }
    return {
        key: [item if isinstance(item, str) else item["_target_"] for item in items if item]
        for key, items in named.items()
    }
