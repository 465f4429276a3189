"""Brings what an earlier rltrain stored to today's format. Every reader goes through here.

Any change to a stored file, but for a new settings key, raises its number in FORMATS and adds a
migration in migrations.py.

For each kind of stored file and each earlier format, the way to the next format.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config import stored, yaml_files
from rltrain.config.schema import Settings
from rltrain.config.stored import Content
from rltrain.support.arrays import derive

# Format 1 did not say whether TD3 or DDPG had trained a policy. They have the same actor, and
# none of these values shapes it.
_PLAIN_ALGO = {
    "critics": 2,
    "policy_delay": 2,
    "target_noise": 0.2,
    "target_noise_clip": 0.5,
    "name": "td3",
}


def _policy_1_to_2(old: Content, file: Path, algo: Content = _PLAIN_ALGO) -> Content:
    """A policy holds the settings of any algorithm, not of TD7 alone, and its history's length."""
    settings = {"algo": dict(old["td7"] or algo), "network": old["network"]}
    kept = {key: old[key] for key in ("observations", "actions", "weights")}
    return {"step": old["step"], "settings": settings, "history": 0, "picture": None, **kept}


def _checkpoint_1_to_2(state: Content, file: Path) -> Content:
    """Replay owns what the collector and the learner held, and TensorBoard is one of the sinks."""
    learner, policies = state["learner"], state["results"]["policies"]
    sampling, learner["generator"] = learner.pop("generators")
    state["replay"] = {
        "store": state["collector"].pop("buffer"),
        "sampler": learner.pop("sampler"),
        "generator": sampling,
    }
    state["device"], state["backend"] = learner.pop("device"), "torch"
    # The collector's moments set the normaliser when they are loaded.
    weights = policies["latest"]["weights"]
    names = [name for name in ("mean", "std") if f"normalizer.{name}" in weights]
    learner["normalizer"] = {name: weights[f"normalizer.{name}"] for name in names}
    learner["reward_scale"] = None
    learner["own"] = {}
    state["collector"] |= {"chosen": None, "skipped": 0}
    state["results"]["first_comparable"] = state["skipped_evaluations"] = 0
    state["results"] |= {"last_returns": {}, "action_gap": None}
    state["baseline"] = state["logged"] = None
    state["changes"] = []
    with suppress(OSError, ValueError, KeyError):  # only the summary has them
        state["changes"] = json.loads(file.with_name("summary.json").read_bytes())["changes"]
    state["sinks"] = {"tensorboard": state.pop("board")}
    for which, policy in policies.items():
        policies[which] = _policy_1_to_2(policy, file, state["settings"]["algo"])
    return state


def _policy_2_to_3(old: Content, file: Path) -> Content:
    """A policy says how it must be run. For an older one, only its run's config.yaml knows."""
    folder = file.parent.parent if file.parent.name == "policies" else file.parent
    config = folder / stored.NAME
    if not (config.is_file() and config.read_bytes().startswith(yaml_files.HEADER.encode())):
        return old | {"usage": None, "loop": None}
    return old | {"usage": _usage(stored.read(config)["env"]), "loop": None}


def _usage(env: Content) -> Content:
    """Nobody has watched whether the wrappers change anything, so they count as if they did."""
    wrappers = [name if isinstance(name, str) else name["_target_"] for name in env["wrappers"]]
    return {"action_repeat": env["action_repeat"], "dt": None, "wrappers": wrappers}


def _checkpoint_2_to_3(state: Content, file: Path) -> Content:
    """The collector holds one batch in place of a list of environments, and guards its scales."""
    collector, settings = state["collector"], state["settings"]
    if "episodes" in collector:  # a run on a log alone plays none
        collector |= _as_one_batch(collector, settings, state["spaces"])
    if moments := collector.get("moments"):
        moments |= {"learnt": np.full(len(moments["mean"]), True), "first_rows": []}
    if scale := state["learner"]["reward_scale"]:
        scale["has_fines"] = False
    for policy in state["results"]["policies"].values():
        policy |= {"usage": _usage(settings["env"]), "loop": None}
    return state


def _as_one_batch(collector: Content, settings: Content, spaces: list[Any]) -> Content:
    from rltrain.policy.actions import Actions  # late, as a report needs no Gymnasium
    from rltrain.policy.observations import Observations

    episodes, actions = collector["episodes"], Actions.from_description(spaces[1])
    inputs = _stacked([episode["obs"] for episode in episodes])
    tapes = [
        {
            "seed": derive(settings["seed"], "episode", copy, episode["episode"]),
            "actions": actions.scale(episode["actions"].reshape(-1, actions.size))
            .ravel()
            .view(np.uint8),
            "checksums": None,
        }
        if episode["length"] == len(episode["actions"])
        else None
        for copy, episode in enumerate(episodes)
    ]
    chosen, size = collector["chosen"], Observations.from_description(spaces[0]).size
    return {
        "inputs": inputs,
        "chosen": chosen and (np.array(chosen[0]), chosen[1]),
        "episodes": {
            "numbers": np.array([episode["episode"] for episode in episodes]),
            "lengths": np.array([episode["length"] for episode in episodes]),
            "totals": np.array([episode["total"] for episode in episodes], float),
            "obs": None if inputs is None else inputs[:, :size].copy(),
            "due": np.flatnonzero([episode["obs"] is None for episode in episodes]),
            "tapes": tapes,
        },
        "noise": _one_noise(collector.pop("noises")),
        "writer": _one_writer(collector.pop("writers")),
    }


def _stacked(rows: list[Any]) -> np.ndarray | None:
    """With zeros in place of those that are None."""
    if (like := next((row for row in rows if row is not None), None)) is None:
        return None
    return np.array([np.zeros_like(like) if row is None else row for row in rows])


def _one_noise(noises: list[Content]) -> Content:
    unused = np.array([len(noise["memory"]) for noise in noises])
    padded = [np.pad(n["memory"], ((unused.max() - len(n["memory"]), 0), (0, 0))) for n in noises]
    return {"rng": noises[0]["rng"], "memory": np.array(padded), "unused": unused}


def _one_writer(writers: list[Content]) -> Content:
    """An old step is: obs, action, reward, next_obs, terminated, truncated, info, return, length,
    success.
    """
    held = [writer["pending"] for writer in writers]
    if "rng" in writers[0]:  # hindsight. Format 1 had no success
        episodes = [[(*s[:5], s[6], s[9] if s[9:] else None) for s in steps] for steps in held]
        return {"episodes": episodes, "rng": writers[0]["rng"]}
    pending = []
    for back in range(max(map(len, held)), 0, -1):
        steps = [steps[-back] if len(steps) >= back else None for steps in held]
        columns = [_stacked([step and step[i] for step in steps]) for i in (0, 1, 2, 3, 4, 7, 8)]
        valid = np.array([step is not None for step in steps])
        pending.append((*columns[:5], valid, np.flatnonzero(~valid), *columns[5:]))
    return {"pending": pending}


MIGRATIONS: dict[tuple[str, int], Callable[[Content, Path], Content]] = {
    ("policy", 1): _policy_1_to_2,
    ("policy", 2): _policy_2_to_3,
    ("checkpoint", 1): _checkpoint_1_to_2,
    ("checkpoint", 2): _checkpoint_2_to_3,
}


FORMATS = {"summary": 1, "policy": 3, "checkpoint": 3}


def upgrade(kind: str, version: int, content: Content, file: Path) -> Content:
    """The content of `file` in today's format."""
    stored.refuse_later(version, FORMATS[kind], file)
    if kind == "checkpoint":  # first, since a migration may read them
        stored.refuse_unknown(content["settings"], file)
        stored.fill_in(content["settings"])
    for earlier in range(version, FORMATS[kind]):
        content = MIGRATIONS[kind, earlier](content, file)
    for policy in _policies_in(kind, content):
        stored.refuse_unknown(policy["settings"], file)
        for field in fields(Settings):  # a policy has only some of the sections
            if field.name in policy["settings"]:
                stored.fill_in(policy["settings"][field.name], field.type)
    return content


def _policies_in(kind: str, content: Content) -> list[Content]:
    if kind == "checkpoint":
        return list(content["results"]["policies"].values())
    return [content] if kind == "policy" else []
