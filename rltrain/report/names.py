"""Names a setting by what the user called it, and by the keys that tell it from its namesakes."""

from collections.abc import Container, Sequence
from itertools import count
from typing import Any

Config = dict[str, Any]  # dotted
FOLLOW_INIT_FROM = (  # if they are "auto"
    *("hparams.actor_lr", "hparams.critic_lr", "hparams.critic_warmup", "hparams.cloning"),
    *("noise.name", "noise.sigma", "network.normalize_obs"),
)


def names(configs: Sequence[Config], methods: Sequence[str]) -> list[str]:
    """`methods` are the experiments', the classes' or the algorithms' names."""
    found: list[str] = []
    for config, method in zip(configs, methods, strict=True):
        namesakes = [c for c, other in zip(configs, methods, strict=True) if other == method]
        keys = label(config, _telling(namesakes))
        is_needed = len(set(methods)) > 1 or not keys
        found.append(unused(f"{method} {keys}".strip() if is_needed else keys, found))
    return found


def unused(name: str, taken: Container[str]) -> str:
    """Different values can read alike, as 1 and "1" do."""
    names = (name if n == 1 else f"{name} ({n})" for n in count(1))
    return next(name for name in names if name not in taken)


def varying(configs: Sequence[Config]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({repr(config.get(key, ...)) for config in configs}) > 1]


def _telling(configs: Sequence[Config]) -> list[str]:
    """The keys that vary, less those that follow from a name: noise=ou implies its sigma."""
    keys = varying(configs)

    def follows(key: str) -> bool:
        name = f"{key.partition('.')[0]}.name"
        if key in FOLLOW_INIT_FROM and "init_from" in keys:
            name = "init_from"
        pairs = {(config.get(name), repr(config.get(key, ...))) for config in configs}
        return key != name and name in keys and len(pairs) == len(dict(pairs))

    telling = [key for key in keys if not follows(key)]
    # gamma=auto differs by environment, where it would give one setting several names.
    others = [key for key in telling if key != "hparams.gamma"]
    if others and len({label(config, others) for config in configs}) == len(configs):
        telling = others
    return sorted(telling, key=lambda key: not key.endswith(".name"))


def label(config: Config, keys: Sequence[str]) -> str:
    def short(key: str) -> str:
        if key == "algo._target_":
            return "agent"
        if key.count(".") == 1 and key.endswith(".name"):
            return key.removesuffix(".name")
        return key.removeprefix("hparams.").removeprefix("env.kwargs.").removeprefix("algo.kwargs.")

    shown = [key for key in keys if key in config and (config[key] or key != "algo._target_")]
    return " ".join(f"{short(key)}={config[key]}" for key in shown)
