"""The one list of algorithms. The rest of rltrain reaches them through it, by name.

It imports no torch, so that settings are checked at once.

For each algorithm: a message for every combination of settings that it cannot work with.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from rltrain.config.schema import Settings, TD7Algo


def td3(settings: Settings) -> Iterator[str]:
    if settings.precision == "bf16" and len(settings.network.hidden) < 2:
        yield (
            "precision=bf16 applies between hidden layers, and network.hidden has only one. "
            "Use precision=fp32."
        )


def xqc(s: Settings) -> Iterator[str]:
    for is_set, key, reason in (
        (s.network.has_users_class, "your own networks", "Its own are the algorithm"),
        (s.network.layer_norm or s.network.critic_layer_norm, "layer norm", "It has batch norm"),
        (s.replay.name == "lap", "replay=lap", "Its loss is a cross-entropy"),
        (s.hparams.reward_scale != "auto", "hparams.reward_scale", "It fits rewards to its atoms"),
        (s.hparams.batch_size < 2, "hparams.batch_size=1", "Batch norm needs several rows"),
        (s.precision == "bf16", "precision=bf16", "It computes in fp32"),
    ):
        if is_set:
            yield f"algo=xqc cannot use {key}. {reason}. Drop it, or use algo=sac."


def td7(settings: Settings) -> Iterator[str]:
    assert isinstance(settings.algo, TD7Algo)
    if settings.hparams.tau != 1:
        yield "algo=td7 copies its targets and has no hparams.tau. Set algo.target_every."
    if settings.network.actor or settings.network.critic:
        yield "algo=td7 cannot use network.actor or network.critic. Use algo=td3."
    if settings.env.critic_only:
        yield "algo=td7's actor shares the critics' encoder, so it cannot use env.critic_only."
    if settings.algo.policy_checkpoints and settings.env.num_envs > 1:
        yield (
            "algo=td7 judges its policy checkpoints on whole episodes, which env.num_envs "
            "above 1 would mix. Add algo.policy_checkpoints=false."
        )


# These keys are about playing, so they must stay as the algorithm's file has them.
UNUSED = {
    "data.share": 1,
    "env.num_envs": 1,
    "env.train_kwargs": {},
    "env.train_wrappers": [],
    "hparams.buffer_size": 1_000_000,
    "hparams.update_every": 1,
    "hparams.updates_per_step": 1,
    "hparams.warmup_steps": 0,
    "replay.name": "uniform",
}


def td3_bc(settings: Settings) -> Iterator[str]:
    if not settings.data.path:
        yield "algo=td3_bc learns from a log. Name it with data.path=FILE."
    for key, value in UNUSED.items():
        if attrgetter(key)(settings) != value:
            name = key.removesuffix(".name")
            yield f"algo=td3_bc learns from the log alone, so {name} means nothing to it. Drop it."
    yield from td3(settings)


def drqv2(s: Settings) -> Iterator[str]:
    for is_set, key, remedy in (
        (s.env.history, "env.history", "It stacks env.frames pictures instead."),
        (s.network.normalize_obs, "network.normalize_obs", "Its preset is preset=pixels_small."),
        (s.network.has_users_class, "network.actor or network.critic", "Use algo=td3."),
        (s.replay.name != "uniform", f"replay={s.replay.name}", "Use replay=uniform."),
        (s.data.path, "data.path", "Logs of pictures are not read."),
        (s.env.critic_only or s.env.keep_info, "env.critic_only or env.keep_info", "Drop it."),
    ):
        if is_set:
            yield f"algo=drqv2 cannot use {key}. {remedy}"
    yield from td3(s)


# These are about replay and critics, and must stay as train.yaml has them.
UNUSED_BY_APG = {key: value for key, value in UNUSED.items() if key != "data.share"} | {
    "env.on_error": "stop",
    "hparams.gamma": 0.99,
    "hparams.tau": 0.005,
    "hparams.critic_lr": 3e-4,
    "hparams.critic_weight_decay": 0,
    "hparams.critic_warmup": 0,
    "hparams.n_step": 1,
    "hparams.reward_scale": 1,
    "hparams.smoothness": 0,
    "hparams.cloning": 0,
    "network.critic": None,
    "network.critic_layer_norm": False,
}


def apg(s: Settings) -> Iterator[str]:
    for key, value in UNUSED_BY_APG.items():
        if attrgetter(key)(s) != value:
            name = key.removesuffix(".name")
            yield f"{name} means nothing to algo=apg. Drop it, or use algo=td3."
    if s.device not in ("auto", "cpu") or s.precision == "bf16":
        yield "algo=apg runs on the CPU in fp32, beside its model. Drop device and precision."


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
    "td3": Algorithm("rltrain.agents.td3:TD3", td3, controls_tasks=True),
    "ddpg": Algorithm("rltrain.agents.td3:TD3", td3, controls_tasks=True),
    "td3_bc": Algorithm(
        "rltrain.agents.td3:TD3BC",
        td3_bc,
        offline=True,
        adds_noise=False,
        overrules=("noise=",),
    ),
    "td7": Algorithm("rltrain.agents.td7:TD7", td7),
    "sac": Algorithm(
        "rltrain.agents.sac:SAC",
        td3,
        adds_noise=False,
        overrules=("noise=",),
        controls_tasks=True,
    ),
    "xqc": Algorithm(
        "rltrain.agents.xqc:XQC",
        xqc,
        adds_noise=False,
        overrules=("noise=", "network=", "hparams="),
        has_own_size=True,
        controls_tasks=True,
    ),
    "drqv2": Algorithm(
        "rltrain.agents.drqv2:DrQv2",
        drqv2,
        sees_pictures=True,
        overrules=("network=", "hparams=", "preset=auto"),
    ),
    "apg": Algorithm(
        "rltrain.control.apg:APG",
        apg,
        adds_noise=False,
        overrules=("noise=", "network=", "hparams=", "preset="),
        controls_tasks=True,
        unrolls=True,
    ),
}
FOR_PICTURES = next(name for name, algorithm in ALGORITHMS.items() if algorithm.sees_pictures)
FOR_LOGS = next(name for name, algorithm in ALGORITHMS.items() if algorithm.offline)
FOR_MODELS = next(name for name, algorithm in ALGORITHMS.items() if algorithm.unrolls)
