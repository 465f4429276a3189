"""Writes the first lines of a run: what it trains, and the settings that shape that."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rltrain.config.algorithms import ALGORITHMS, preset_name
from rltrain.config.names import method_name
from rltrain.config.schema import TASK_SECTIONS, Settings
from rltrain.config.stored import dotted
from rltrain.config.unused import OFF, applicable
from rltrain.runs.folder import Summary
from rltrain.support.terminal import wrapped

WIDTH = 100
MARGIN = 10  # A section's name stands in this many columns.
SECTIONS = ("algo", "env", "network", "hparams", "noise", "replay", "data", "eval", "own")
# A key with one of these values does nothing, as does one with its value in `OFF`.
IDLE = {
    "env.num_envs": 1,
    "env.subprocess": False,
    "network.layer_norm": False,
    "hparams.actor_weight_decay": 0,
    "hparams.critic_weight_decay": 0,
    "eval.video": False,
}


def lines(settings: Settings, summary: Summary, preset: str) -> Iterator[str]:
    """`preset` describes where the run's settings come from."""
    config = asdict(settings)
    title = f"Training {method_name(config)} on {settings.env.id} for {settings.steps:,} steps:"
    details = (
        f"seed {settings.seed}, device {summary['device']}, precision {summary['precision']}, "
        f"backend {summary['backend']}"
    )
    if len(f"{title} {details}") <= WIDTH:
        yield f"{title} {details}"
    else:
        yield from [*wrapped(title, WIDTH), f"  {details}"]
    yield from _row("preset", preset)
    if preset_name(config) == "paper":
        yield from _row("paper", ALGORITHMS[settings.algo.name].paper)
    shown = applicable(config)
    for section in SECTIONS:
        yield from _row(section, " ".join(_pairs(section, shown.get(section) or {})))
    yield f"  folder  {summary['folder']}"


def _row(name: str, text: str) -> Iterator[str]:
    for line in wrapped(text, WIDTH - MARGIN):
        yield f"  {name:{MARGIN - 2}}{line}"
        name = ""


def _pairs(section: str, values: dict[str, Any]) -> Iterator[str]:
    """Yields key=value for each key that has an effect. A task's long tables show their names."""
    if section == "env":
        values = values | {key: ",".join(values[key]) for key in TASK_SECTIONS if key in values}
    idle = {} if section == "algo" else OFF | IDLE
    for key, value in sorted(dotted(values).items(), key=lambda pair: pair[0] != "name"):
        if value not in (None, [], "", idle.get(f"{section}.{key}")):
            text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
            yield f"{key}={value if isinstance(value, str) else text}"
