"""Finds the keys that do not apply to a run, such as a log's columns in a run without a log.

What shows a run's settings leaves them out, and a main config may leave them out too.
"""

import copy
from collections.abc import Mapping
from typing import Any

from rltrain.config.algorithms import ALGORITHMS, UNUSED_BY_APG, UNUSED_BY_TD3_BC
from rltrain.config.parse import keys
from rltrain.config.schema import TASK_KEYS, TASK_SECTIONS, Settings
from rltrain.config.stored import dotted

# A key that was added for a feature says which value means "without it".
OFF = {key: f.metadata["earlier"] for key, f in keys(Settings) if "earlier" in f.metadata}
BUILT_IN_NETWORKS = {
    "network.hidden": [256, 256],
    "network.activation": "relu",
    "network.layer_norm": False,
    "network.critic_layer_norm": False,
}
EVALUATING = {"eval.every": 5_000, "eval.seed": 0, "eval.max_steps": 5_000, "eval.video": False}


def applicable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nested settings without the keys that do not apply, or the sections left empty."""
    shown = copy.deepcopy(dict(config))
    for key in _unused(dotted(config)):
        section, _, name = key.partition(".")
        shown[section].pop(name, None)
    return {key: value for key, value in shown.items() if value != {}}


def fill_in_unused(values: dict[str, Any]) -> None:
    """Gives back what `applicable` has left out."""
    for key, value in _unused(dotted(values)).items():
        section, _, name = key.partition(".")
        if isinstance(values.setdefault(section, {}), dict):
            values[section].setdefault(name, copy.deepcopy(value))
    values.setdefault("own", {})


def _unused(flat: dict[str, Any]) -> dict[str, Any]:
    """Returns each key that does not apply, with a value that it may have all the same."""
    name = str(flat.get("algo.name"))
    algorithm = ALGORITHMS.get(name, ALGORITHMS["td3"])
    off = []
    if not flat.get("env.plant"):
        off += [f"env.{key}" for key in (*TASK_KEYS, *TASK_SECTIONS)]
    if not flat.get("data.path"):
        off += [key for key in OFF if key.startswith("data.")]
    if not algorithm.sees_pictures:
        off += ["env.pixels", "env.frames"]
    if not flat.get("algo._target_"):
        off += ["algo._target_", "algo.kwargs"]
    if flat.get("hparams.lr_schedule") == "constant":
        off.append("hparams.final_lr_share")
    if flat.get("algo.critics") in (None, 1):
        off.append("hparams.min_q")
    if name not in ("td3", "ddpg"):
        off.append("hparams.tanh_penalty")
    has_buffer = not (algorithm.offline or algorithm.unrolls or algorithm.sees_pictures)
    if not has_buffer or flat.get("replay.name") == "lap":
        off.append("hparams.recency")
    unused = {key: OFF[key] for key in off}
    if algorithm.offline:
        unused |= UNUSED_BY_TD3_BC
    if algorithm.unrolls:
        unused |= UNUSED_BY_APG
    if name == "td7":
        unused["hparams.tau"] = 1.0
    if flat.get("algo.target_noise") == 0:
        unused["algo.target_noise_clip"] = 0.5
    if flat.get("network.actor._target_") and flat.get("network.critic._target_"):
        unused |= BUILT_IN_NETWORKS
    if flat.get("eval.episodes") == 0:
        unused |= EVALUATING | {key: OFF[key] for key in OFF if key.startswith("eval.")}
    return unused
