"""The one list of algorithms. The rest of rltrain reaches them through it, by name.

It imports no torch, so that settings are checked at once.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from rltrain.config import conflicts
from rltrain.config.schema import Settings


class Algorithm(NamedTuple):
    agent: str  # "module:Class"
    # A message for each combination of settings that it cannot work with.
    conflicts: Callable[[Settings], Iterable[str]]
    offline: bool = False  # whether it learns from a log alone
    adds_noise: bool = True  # to the actions that it plays
    overrules: tuple[str, ...] = ()  # the starts of arguments that its file would make void
    has_own_size: bool = False  # whether its file suits every environment, without a preset
    sees_pictures: bool = False
    controls_tasks: bool = False
    unrolls: bool = False  # whether it learns through a task's model, and so has no replay


ALGORITHMS = {
    "td3": Algorithm("rltrain.agents.td3:TD3", conflicts.td3, controls_tasks=True),
    "ddpg": Algorithm("rltrain.agents.td3:TD3", conflicts.td3, controls_tasks=True),
    "td3_bc": Algorithm(
        "rltrain.agents.td3_bc:TD3BC",
        conflicts.td3_bc,
        offline=True,
        adds_noise=False,
        overrules=("noise=",),
    ),
    "td7": Algorithm("rltrain.agents.td7.agent:TD7", conflicts.td7),
    "sac": Algorithm(
        "rltrain.agents.sac:SAC",
        conflicts.td3,
        adds_noise=False,
        overrules=("noise=",),
        controls_tasks=True,
    ),
    "xqc": Algorithm(
        "rltrain.agents.xqc.agent:XQC",
        conflicts.xqc,
        adds_noise=False,
        overrules=("noise=", "network=", "hparams="),
        has_own_size=True,
        controls_tasks=True,
    ),
    "drqv2": Algorithm(
        "rltrain.agents.drqv2.agent:DrQv2",
        conflicts.drqv2,
        sees_pictures=True,
        overrules=("network=", "hparams=", "preset=auto"),
    ),
    "apg": Algorithm(
        "rltrain.agents.apg:APG",
        conflicts.apg,
        adds_noise=False,
        overrules=("noise=", "network=", "hparams=", "preset="),
        controls_tasks=True,
        unrolls=True,
    ),
}
FOR_PICTURES = next(name for name, algorithm in ALGORITHMS.items() if algorithm.sees_pictures)
FOR_LOGS = next(name for name, algorithm in ALGORITHMS.items() if algorithm.offline)
FOR_MODELS = next(name for name, algorithm in ALGORITHMS.items() if algorithm.unrolls)
