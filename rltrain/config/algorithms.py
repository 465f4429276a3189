"""The one list of algorithms, and the settings that each cannot work with.

The rest of rltrain reaches an agent through this list, by name. Nothing here imports torch, so
that settings are checked at once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from rltrain.config.schema import Settings, TD7Algo

# These keys are about collecting transitions. An algorithm that collects none needs these values.
_COLLECTING = {
    "env.num_envs": 1,
    "env.train_kwargs": {},
    "env.train_wrappers": [],
    "hparams.buffer_size": 1_000_000,
    "hparams.update_every": 1,
    "hparams.updates_per_step": 1,
    "hparams.warmup_steps": 0,
    "replay.name": "uniform",
}
UNUSED_BY_TD3_BC = {"data.share": 1} | _COLLECTING
# APG has no critics either, so their keys must stay as train.yaml has them.
UNUSED_BY_APG = _COLLECTING | {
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
PAPERS_STEPS = 1_000_000  # The papers train for this long.
# A run describes its preset so if it has the papers' settings only because it is a MuJoCo task.
FOR_MUJOCO = "paper, the default for MuJoCo tasks; preset=auto learns sooner"
# A run that has not noted its preset has the papers' settings if it has these of train.yaml.
PAPER_VALUES = {
    "network": {"hidden": [256, 256], "layer_norm": False},
    "hparams": {
        "gamma": 0.99,
        "batch_size": 256,
        "actor_lr": 3e-4,
        "critic_lr": 3e-4,
        "n_step": 1,
        "reward_scale": 1,
        "lr_schedule": "constant",
    },
}


class Algorithm(NamedTuple):
    """What the rest of rltrain needs to know about an algorithm without importing it."""

    agent: str  # The agent's class is named as "module:Class".
    # This yields a message for each setting that the algorithm cannot work with.
    own_conflicts: Callable[[Settings], Iterable[str]]
    paper: str = ""  # This says whose settings preset=paper gives it.
    paper_label: str = "paper"  # Reports call those settings so.
    offline: bool = False  # It learns from a log alone.
    adds_noise: bool = True  # It explores by adding noise to its actions.
    overrules: tuple[str, ...] = ()  # Its YAML file would void the arguments that start so.
    has_own_size: bool = False  # Its YAML file suits every environment, without a preset.
    sees_pictures: bool = False
    controls_tasks: bool = False
    unrolls: bool = False  # It learns by differentiating a task's model, and so has no replay.

    def conflicts(self, settings: Settings) -> Iterator[str]:
        """Yields a message for each setting that the algorithm would ignore or cannot use."""
        if settings.hparams.final_lr_share and settings.hparams.lr_schedule == "constant":
            yield (
                "hparams.final_lr_share has no effect with hparams.lr_schedule=constant. Set it to "
                "0, or choose the schedule linear or cosine."
            )
        yield from self.own_conflicts(settings)


def preset_name(config: Mapping[str, Any]) -> str | None:
    """Returns whose settings a run started from. Where log.preset is empty, its values may tell."""
    algo = config["algo"]
    if config["log"]["preset"] or algo["name"] == "apg":
        return config["log"]["preset"]
    if algo["name"] == "xqc":
        return {512: "paper", 128: "auto"}.get(algo["critic_width"])
    if algo["name"] == "drqv2":
        return {32: "paper", 16: "pixels_small"}.get(algo["channels"])
    hparams = config["hparams"]
    if hparams["reward_scale"] == "auto" and hparams["lr_schedule"] == "linear":
        return "task" if config["env"]["plant"] else "auto"
    is_paper = all(config[key] | values == config[key] for key, values in PAPER_VALUES.items())
    return "paper" if is_paper else None


def _bf16_conflicts(settings: Settings) -> Iterator[str]:
    if settings.precision == "bf16" and len(settings.network.hidden) < 2:
        yield (
            "precision=bf16 applies between hidden layers, and network.hidden has only one. "
            "Use precision=fp32."
        )


def _td3_bc_conflicts(settings: Settings) -> Iterator[str]:
    if not settings.data.path:
        yield "algo=td3_bc learns from a log. Name it with data.path=FILE."
    for key in _changed(settings, UNUSED_BY_TD3_BC):
        yield f"algo=td3_bc learns from the log alone, so {key} has no effect. Drop that key."
    yield from _bf16_conflicts(settings)


def _td7_conflicts(settings: Settings) -> Iterator[str]:
    assert isinstance(settings.algo, TD7Algo)
    if settings.hparams.tau != 1:
        yield "algo=td7 copies its targets and has no hparams.tau. Set algo.target_every."
    if settings.network.has_users_class:
        yield "algo=td7 cannot use network.actor or network.critic. Use algo=td3."
    if settings.env.critic_only:
        yield "algo=td7's actor shares the critics' encoder, so it cannot use env.critic_only."
    if settings.algo.policy_checkpoints and settings.env.num_envs > 1:
        yield (
            "algo=td7 evaluates its policy checkpoints on whole episodes, which env.num_envs above "
            "1 would mix. Add algo.policy_checkpoints=false."
        )


def _xqc_conflicts(settings: Settings) -> Iterator[str]:
    message = "algo=xqc cannot use {}. {}. Drop that setting, or use algo=sac."
    if settings.network.has_users_class:
        yield message.format("your own networks", "XQC's architecture is part of the algorithm")
    if settings.network.layer_norm or settings.network.critic_layer_norm:
        yield message.format("layer norm", "XQC uses batch norm")
    if settings.replay.name == "lap":
        yield message.format("replay=lap", "XQC's critic loss is a cross-entropy")
    if settings.hparams.reward_scale != "auto":
        yield message.format("hparams.reward_scale", "XQC scales rewards to fit its critics' atoms")
    if settings.hparams.batch_size < 2:
        yield message.format("hparams.batch_size=1", "Batch norm needs several transitions")
    if settings.precision == "bf16":
        yield message.format("precision=bf16", "XQC computes in fp32")


def _drqv2_conflicts(settings: Settings) -> Iterator[str]:
    if settings.env.history:
        yield "algo=drqv2 cannot use env.history. Set env.frames to stack images instead."
    if settings.network.normalize_obs:
        yield (
            "algo=drqv2 cannot use network.normalize_obs. Drop that key, or use "
            "preset=pixels_small."
        )
    if settings.network.has_users_class:
        yield "algo=drqv2 cannot use network.actor or network.critic. Use algo=td3."
    if settings.replay.name != "uniform":
        yield f"algo=drqv2 cannot use replay={settings.replay.name}. Use replay=uniform."
    if settings.data.path:
        yield (
            "algo=drqv2 cannot use data.path. rltrain does not read logs of images. Drop data.path."
        )
    if settings.env.critic_only or settings.env.keep_info:
        yield "algo=drqv2 cannot use env.critic_only or env.keep_info. Drop those keys."
    yield from _bf16_conflicts(settings)


def _apg_conflicts(settings: Settings) -> Iterator[str]:
    for key in _changed(settings, UNUSED_BY_APG):
        yield f"{key} has no effect with algo=apg. Drop it, or use algo=td3."
    if settings.device not in ("auto", "cpu") or settings.precision == "bf16":
        yield "algo=apg runs only on the CPU in fp32. Drop device and precision."


def _changed(settings: Settings, usual: dict[str, Any]) -> Iterator[str]:
    """Yields the keys that lack their usual value, as the command line names them."""
    for key, value in usual.items():
        if attrgetter(key)(settings) != value:
            yield key.removesuffix(".name")


ALGORITHMS = {
    "td3": Algorithm(
        agent="rltrain.agents.td3:TD3",
        own_conflicts=_bf16_conflicts,
        paper="the settings of the TD3 authors' code (Fujimoto et al., 2018)",
        controls_tasks=True,
    ),
    "ddpg": Algorithm(
        agent="rltrain.agents.td3:TD3",
        own_conflicts=_bf16_conflicts,
        paper=(
            "TD3's settings, as in the TD3 authors' OurDDPG. For the settings of Lillicrap et al. "
            "(2016), add hparams=ddpg_paper network=paper noise=ou"
        ),
        paper_label="TD3-paper settings",
        controls_tasks=True,
    ),
    "td3_bc": Algorithm(
        agent="rltrain.agents.td3:TD3BC",
        own_conflicts=_td3_bc_conflicts,
        paper="the settings of Fujimoto and Gu (2021)",
        offline=True,
        adds_noise=False,
        overrules=("noise=",),
    ),
    "td7": Algorithm(
        agent="rltrain.agents.td7:TD7",
        own_conflicts=_td7_conflicts,
        paper="the settings of Fujimoto et al. (2023)",
    ),
    "sac": Algorithm(
        agent="rltrain.agents.sac:SAC",
        own_conflicts=_bf16_conflicts,
        paper="the settings of Haarnoja et al. (2018), but with TD3's warm-up",
        adds_noise=False,
        overrules=("noise=",),
        controls_tasks=True,
    ),
    "xqc": Algorithm(
        agent="rltrain.agents.xqc:XQC",
        own_conflicts=_xqc_conflicts,
        paper="the settings of Palenicek et al. (2025) for MuJoCo",
        adds_noise=False,
        overrules=("noise=", "network=", "hparams="),
        has_own_size=True,
        controls_tasks=True,
    ),
    "drqv2": Algorithm(
        agent="rltrain.agents.drqv2:DrQv2",
        own_conflicts=_drqv2_conflicts,
        paper="the settings of Yarats et al. (2021) for their easy tasks",
        sees_pictures=True,
        overrules=("network=", "hparams=", "preset=auto"),
    ),
    "apg": Algorithm(
        agent="rltrain.control.apg:APG",
        own_conflicts=_apg_conflicts,
        adds_noise=False,
        overrules=("noise=", "network=", "hparams=", "preset="),
        controls_tasks=True,
        unrolls=True,
    ),
}
# Messages recommend these algorithms.
FOR_PICTURES = next(name for name, algorithm in ALGORITHMS.items() if algorithm.sees_pictures)
FOR_LOGS = next(name for name, algorithm in ALGORITHMS.items() if algorithm.offline)
FOR_MODELS = next(name for name, algorithm in ALGORITHMS.items() if algorithm.unrolls)
