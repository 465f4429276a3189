"""Brings what an earlier rltrain stored to today's format. Every reader goes through `upgrade`.

Any change to a stored file, but for a new settings key, raises its number in `FORMATS` and adds a
function to `MIGRATIONS`, which takes the content from one format to the next.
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

FORMATS = {"summary": 2, "policy": 4, "checkpoint": 4}
# Format 1 did not say whether TD3 or DDPG had trained a policy. They have the same actor, and
# none of these values shapes it.
_PLAIN_ALGO = {
    "critics": 2,
    "policy_delay": 2,
    "target_noise": 0.2,
    "target_noise_clip": 0.5,
    "name": "td3",
}


def upgrade(kind: str, version: int, content: Content, file: Path) -> Content:
    """Returns the content of `file` in today's format."""
    stored.refuse_later(version, FORMATS[kind], file)
    if kind == "checkpoint":  # Its settings come first, since a migration may read them.
        stored.refuse_unknown(content["settings"], file)
        stored.fill_in(content["settings"])
    for earlier in range(version, FORMATS[kind]):
        content = MIGRATIONS[kind, earlier](content, file)
    for policy in _policies_in(kind, content):
        stored.refuse_unknown(policy["settings"], file)
        for field in fields(Settings):  # A policy has only some of the sections.
            if field.name in policy["settings"]:
                stored.fill_in(policy["settings"][field.name], field.type)
    return content


def _policies_in(kind: str, content: Content) -> list[Content]:
    if kind == "checkpoint":
        return list(content["results"]["policies"].values())
    return [content] if kind == "policy" else []


def _policy_1_to_2(old: Content, file: Path, algo: Content = _PLAIN_ALGO) -> Content:
    """A policy holds the settings of any algorithm, not of TD7 alone, and its history's length."""
    settings = {"algo": dict(old["td7"] or algo), "network": old["network"]}
    kept = {key: old[key] for key in ("observations", "actions", "weights")}
    return {"step": old["step"], "settings": settings, "history": 0, "picture": None, **kept}


def _checkpoint_1_to_2(state: Content, file: Path) -> Content:
    """Replay owns what the collector and the learner held, and TensorBoard is one of the sinks."""
    learner = state["learner"]
    policies = state["results"]["policies"]
    sampling, learner["generator"] = learner.pop("generators")
    state["replay"] = {
        "store": state["collector"].pop("buffer"),
        "sampler": learner.pop("sampler"),
        "generator": sampling,
    }
    state["device"] = learner.pop("device")
    state["backend"] = "torch"
    # The collector's moments set the normaliser when they are loaded.
    weights = policies["latest"]["weights"]
    names = [name for name in ("mean", "std") if f"normalizer.{name}" in weights]
    learner["normalizer"] = {name: weights[f"normalizer.{name}"] for name in names}
    learner["reward_scale"] = None
    learner["own"] = {}
    state["collector"] |= {"chosen": None, "skipped": 0}
    state["results"] |= {"first_comparable": 0, "last_returns": {}, "action_gap": None}
    state |= {"skipped_evaluations": 0, "baseline": None, "logged": None, "changes": []}
    with suppress(OSError, ValueError, KeyError):  # Only the summary has the changes.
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
    """Lists every wrapper, since format 2 did not watch which of them change anything."""
    wrappers = [name if isinstance(name, str) else name["_target_"] for name in env["wrappers"]]
    return {"action_repeat": env["action_repeat"], "dt": None, "wrappers": wrappers}


def _checkpoint_2_to_3(state: Content, file: Path) -> Content:
    """The collector holds one vector environment in place of a list, and guards its scales."""
    collector = state["collector"]
    settings = state["settings"]
    if "episodes" in collector:  # A run on a log alone plays no episodes.
        collector |= _as_vector_env(collector, settings, state["spaces"])
    moments = collector.get("moments")
    if moments:
        moments |= {"learnt": np.full(len(moments["mean"]), True), "first_rows": []}
    if state["learner"]["reward_scale"]:
        state["learner"]["reward_scale"]["has_fines"] = False
    for policy in state["results"]["policies"].values():
        policy |= {"usage": _usage(settings["env"]), "loop": None}
    return state


def _as_vector_env(collector: Content, settings: Content, spaces: list[Any]) -> Content:
    """Turns the collector's state for each environment into arrays with a row for each."""
    from rltrain.policy.actions import Actions  # A report must not wait for Gymnasium.
    from rltrain.policy.observations import Observations

    episodes = collector["episodes"]
    actions = Actions.from_description(spaces[1])
    obs_size = Observations.from_description(spaces[0]).size
    inputs = _stacked([episode["obs"] for episode in episodes])
    tapes: list[Content | None] = []  # A resume replays these actions to reach the same state.
    for index, episode in enumerate(episodes):
        if episode["length"] != len(episode["actions"]):
            tapes.append(None)
            continue
        seed = derive(settings["seed"], "episode", index, episode["episode"])
        scaled = actions.scale(episode["actions"].reshape(-1, actions.size))
        tapes.append({"seed": seed, "actions": scaled.ravel().view(np.uint8), "checksums": None})
    chosen = collector["chosen"]
    return {
        "inputs": inputs,
        "chosen": (np.array(chosen[0]), chosen[1]) if chosen else None,
        "episodes": {
            "numbers": np.array([episode["episode"] for episode in episodes]),
            "lengths": np.array([episode["length"] for episode in episodes]),
            "totals": np.array([episode["total"] for episode in episodes], float),
            "obs": None if inputs is None else inputs[:, :obs_size].copy(),
            "due": np.flatnonzero([episode["obs"] is None for episode in episodes]),
            "tapes": tapes,
        },
        "noise": _one_noise(collector.pop("noises")),
        "writer": _one_writer(collector.pop("writers")),
    }


def _stacked(rows: list[Any]) -> np.ndarray | None:
    """Stacks the rows, with zeros for those that are None. Returns None if all are."""
    given = [row for row in rows if row is not None]
    if not given:
        return None
    return np.array([np.zeros_like(given[0]) if row is None else row for row in rows])


def _one_noise(noises: list[Content]) -> Content:
    """Joins the noise that each environment has drawn but not used, padded at the front."""
    unused = np.array([len(noise["memory"]) for noise in noises])
    padded = [
        np.pad(noise["memory"], ((unused.max() - count, 0), (0, 0)))
        for noise, count in zip(noises, unused, strict=True)
    ]
    return {"rng": noises[0]["rng"], "memory": np.array(padded), "unused": unused}


def _one_writer(writers: list[Content]) -> Content:
    """Joins the steps that each environment has not yet written to replay.

    An old step holds: 0 obs, 1 action, 2 reward, 3 next_obs, 4 terminated, 5 truncated, 6 info,
    7 return, 8 length and, from format 2 on, 9 success.
    """
    held = [writer["pending"] for writer in writers]
    if "rng" in writers[0]:  # Hindsight replay holds whole episodes.
        episodes = [[_hindsight_step(step) for step in steps] for steps in held]
        return {"episodes": episodes, "rng": writers[0]["rng"]}
    pending = []
    for back in range(max(map(len, held)), 0, -1):
        steps = [steps[-back] if len(steps) >= back else None for steps in held]
        transition = [_column(steps, index) for index in range(5)]
        valid = np.array([step is not None for step in steps])
        done = np.flatnonzero(~valid)
        pending.append((*transition, valid, done, _column(steps, 7), _column(steps, 8)))
    return {"pending": pending}


def _hindsight_step(step: list[Any]) -> tuple[Any, ...]:
    success = step[9] if len(step) > 9 else None
    return (*step[:5], step[6], success)


def _column(steps: list[Any], index: int) -> np.ndarray | None:
    return _stacked([None if step is None else step[index] for step in steps])


def _policy_3_to_4(old: Content, file: Path) -> Content:
    """A policy holds its verdict, and a control law may have an LQG and has a wider guard."""
    loop = old["loop"] and _control_law_3_to_4(dict(old["loop"]))
    return old | {"verdict": None, "loop": loop}


def _control_law_3_to_4(law: Content) -> Content:
    """The readings that were believed are now those on which the network may act.

    The guard follows control/guard.py, as far as the law's own scales tell the task's ranges.
    """
    centre = law["centre"]
    width = law["width"]
    low = law.pop("lowest")
    high = law.pop("highest")
    sensors, setpoints = law["pid"]["estimate"].shape
    is_sensor = np.arange(len(centre)) < sensors
    span_low = np.minimum(centre - width / 2, 0)
    span_high = np.maximum(centre + width / 2, 0)
    reach = np.where(is_sensor, 10 * (span_high - span_low), 1e30)
    # The old bounds lay two ranges beyond the usual setpoints, which themselves were in the range.
    usual = np.where(is_sensor, 0, 2 * np.maximum((high - low) / 5, width))
    guard = {
        "lowest": np.minimum(span_low - reach, low),
        "highest": np.maximum(span_high + reach, high),
        "jump": np.minimum(width, 4999.5) * is_sensor,
        "code": np.where(is_sensor | (span_low > -9999), -9999, 1e30),
        "trained_low": np.minimum(low + usual, centre - 0.5001 * width),
        "trained_high": np.maximum(high - usual, centre + 0.5001 * width),
    }
    return law | {
        "pid": law["pid"] | {"lead": np.zeros(setpoints)},
        "lqg": None,
        "base_name": "pid",
        "period": None,
        "guard": guard,
        "setpoint_entries": [sensors, sensors + setpoints],
        "pairs": np.zeros((sensors, setpoints)),
        "steepest": None,
        "gate": 0.0,
    }


def _checkpoint_3_to_4(state: Content, file: Path) -> Content:
    """APG keeps its distance from a limit, and a task's selection may gate its network."""
    if "merit" in state["schedule"]:
        state["schedule"]["gate"] = 0.0
    agent = state["learner"]["agent"]
    if "move_prices" in agent:
        agent["back_off"] = 0 * agent["trust"]
    policies = state["results"]["policies"]
    policies |= {which: _policy_3_to_4(policy, file) for which, policy in policies.items()}
    return state


MIGRATIONS: dict[tuple[str, int], Callable[[Content, Path], Content]] = {
    ("policy", 1): _policy_1_to_2,
    ("policy", 2): _policy_2_to_3,
    ("policy", 3): _policy_3_to_4,
    ("summary", 1): lambda summary, _: summary | {"verdict": None},
    ("checkpoint", 1): _checkpoint_1_to_2,
    ("checkpoint", 2): _checkpoint_2_to_3,
    ("checkpoint", 3): _checkpoint_3_to_4,
}
