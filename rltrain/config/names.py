"""Finds the settings that name Python code, so that it can be checked, copied and labelled."""

from collections.abc import Mapping
from typing import Any

from rltrain.config.problems import BUILT_IN, problem_of
from rltrain.config.schema import Settings
from rltrain.support import imports, search

MAY_BE_IDS = ("env", "env.plant")  # These may name a registered id, as in module:Id-v0.
# The code of these keys only looks on. So a run keeps no copy of it, and it may be edited.
ONLOOKERS = ("eval.baseline", "callbacks")


def names_code(baseline: str | None) -> bool:
    """Returns whether a baseline is code, rather than a built-in controller or a run's folder."""
    return baseline not in (None, *BUILT_IN) and not search.located(str(baseline)).is_dir()


def code_names(settings: Settings) -> dict[str, list[str]]:
    """Returns the `module:name` or `module.Name` of the code that each such key names."""
    env = settings.env
    baseline = settings.eval.baseline
    named: dict[str, list[Any]] = {
        "env": [],
        "env.plant": [],
        "env.output": [],
        **problem_of(env).code_names(),
        "env.wrappers": env.wrappers,
        "env.train_wrappers": env.train_wrappers,
        "network.actor": [settings.network.actor],
        "network.critic": [settings.network.critic],
        "algo._target_": [settings.algo._target_],
        "callbacks": settings.callbacks,
        "eval.baseline": [baseline if names_code(baseline) else None],
    }
    return {
        key: [item if isinstance(item, str) else item["_target_"] for item in items if item]
        for key, items in named.items()
    }


def module_names(settings: Settings) -> dict[str, list[str]]:
    """Returns the modules that each such key names."""
    return {
        key: [module_of(name, key) for name in names] for key, names in code_names(settings).items()
    }


def module_of(name: str, key: str) -> str:
    return name.rpartition(":")[0] if key in MAY_BE_IDS else imports.split(name)[0]


def method_name(config: Mapping[str, Any]) -> str:
    """Returns what the user calls a run's method: its label, agent class or algorithm."""
    algo = config["algo"]
    return config["log"]["label"] or imports.split(algo["_target_"] or algo["name"])[1]
