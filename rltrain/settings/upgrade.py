"""Brings what an earlier rltrain stored to today's schema. Every reader goes through here.

A new settings key needs nothing in this file: its field says what earlier runs did, and that is
filled in. Any other change to a stored file raises its number in FORMATS and adds a migration.
"""

import copy
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.settings.fields import by_name, options
from rltrain.settings.parse import option_for, refuse_unknown_keys
from rltrain.settings.schema import Settings
from rltrain.support.errors import BadInput

Content = dict[str, Any]
FORMATS = {"config": 1, "summary": 1, "policy": 3, "checkpoint": 3}


def upgrade(kind: str, version: int, content: Content, file: Path) -> Content:
    """The content of `file` in today's format."""
    refuse_later(kind, version, file)
    for earlier in range(version, FORMATS[kind]):
        content = MIGRATIONS[kind, earlier](content)
    for settings in _settings_in(kind, content):
        _refuse_unknown(settings, file)
        fill_in(settings)
    for policy in _policies_in(kind, content):
        _refuse_unknown(policy["settings"], file)
        for field in fields(Settings):  # a policy has only some of the sections
            if field.name in policy["settings"]:
                fill_in(policy["settings"][field.name], field.type)
    return content


def refuse_later(kind: str, version: int, file: Path) -> None:
    if version > FORMATS[kind]:
        raise BadInput(
            f"{file} has format {version}, newer than the {FORMATS[kind]} that this rltrain "
            "reads. Upgrade rltrain."
        )


def fill_in(values: Content, kind: Any = Settings) -> None:
    """Gives each missing key the value that means what rltrain did before it had that key."""
    schema = by_name(kind).get(str(values.get("name")), options(kind)[0])
    for field in fields(schema):
        if "earlier" in field.metadata:
            values.setdefault(field.name, copy.deepcopy(field.metadata["earlier"]))
        elif options(field.type) and isinstance(section := values.get(field.name, {}), dict):
            fill_in(section, field.type)
            if section:
                values[field.name] = section


def _settings_in(kind: str, content: Content) -> list[Content]:
    if kind == "checkpoint":
        return [content["settings"]]
    return [content] if kind == "config" else []


def _policies_in(kind: str, content: Content) -> list[Content]:
    if kind == "checkpoint":
        return list(content["results"]["policies"].values())
    return [content] if kind == "policy" else []


def _refuse_unknown(settings: Content, file: Path) -> None:
    """A later rltrain may add keys and options without changing the format."""
    try:
        refuse_unknown_keys(Settings, settings)
        for field in fields(Settings):
            if isinstance(section := settings.get(field.name), dict):
                option_for(field.type, section, field.name)
    except BadInput as error:
        raise BadInput(f"{file}: {error}\nUpgrade rltrain if a later version wrote it.") from None


# Format 1 did not say whether TD3 or DDPG had trained a policy. They have the same actor, and
# none of these values shapes it.
_PLAIN_ALGO = {
    "critics": 2,
    "policy_delay": 2,
    "target_noise": 0.2,
    "target_noise_clip": 0.5,
    "name": "td3",
}


def _policy_1_to_2(old: Content, algo: Content = _PLAIN_ALGO) -> Content:
    """A policy holds the settings of any algorithm, not of TD7 alone, and its history's length."""
    settings = {"algo": dict(old["td7"] or algo), "network": old["network"]}
    kept = {key: old[key] for key in ("observations", "actions", "weights")}
    return {"step": old["step"], "settings": settings, "history": 0, "picture": None, **kept}


def _checkpoint_1_to_2(state: Content) -> Content:
    """Replay owns what the collector and the learner held, and TensorBoard is one of the sinks."""
    learner, policies = state["learner"], state["results"]["policies"]
    sampling, learner["generator"] = learner.pop("generators")
    state["replay"] = {
        "store": state["collector"].pop("buffer"),
        "sampler": learner.pop("sampler"),
        "generator": sampling,
    }
    state["device"], state["backend"] = learner.pop("device"), "torch"
    learner["reward_scale"] = learner["normalizer"] = None
    learner["own"] = {}
    state["collector"] |= {"chosen": None, "skipped": 0}
    state["results"]["first_comparable"] = state["skipped_evaluations"] = 0
    state["results"] |= {"last_returns": {}, "action_gap": None}
    state["baseline"] = state["logged"] = None
    state["changes"] = None  # only the summary has them
    state["sinks"] = {"tensorboard": state.pop("board")}
    for which, policy in policies.items():
        policies[which] = _policy_1_to_2(policy, state["settings"]["algo"])
    return state


def _policy_2_to_3(old: Content) -> Content:
    """A policy says how it must be run. For an older one, only its run's config.yaml knows."""
    return old | {"usage": None}


def _checkpoint_2_to_3(state: Content) -> Content:
    """An episode has a checksum for each step, and the scales keep what guards against outliers."""
    collector = state["collector"]
    for episode in collector.get("episodes", ()):
        episode["checksums"] = None
    if moments := collector.get("moments"):
        moments |= {"learnt": np.full(len(moments["mean"]), True), "first_rows": []}
    if scale := state["learner"]["reward_scale"]:
        scale["has_fines"] = False
    policies = state["results"]["policies"]
    for which, policy in policies.items():
        policies[which] = _policy_2_to_3(policy)
    return state


# For each kind of file and each earlier format, the way to the next format.
MIGRATIONS: dict[tuple[str, int], Callable[[Content], Content]] = {
    ("policy", 1): _policy_1_to_2,
    ("policy", 2): _policy_2_to_3,
    ("checkpoint", 1): _checkpoint_1_to_2,
    ("checkpoint", 2): _checkpoint_2_to_3,
}
