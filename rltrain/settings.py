"""The schema: every setting with its type and range. The default values are in configs/."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple


class Rule(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Rule("at least 1", lambda n: n >= 1)]
Whole = Annotated[int, Rule("at least 0", lambda n: n >= 0)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
Rate = Annotated[float, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)]
Activation = Literal["relu", "elu", "tanh", "silu", "gelu", "leaky_relu"]
# A class and its keyword arguments: {"_target_": "module.Class", "width": 64}.
Target = Annotated[
    dict[str, Any],
    Rule("a mapping with _target_: module.Class", lambda d: isinstance(d.get("_target_"), str)),
]


def _is_device(name: str) -> bool:
    kind, colon, index = name.partition(":")
    return kind == "cuda" and index.isdecimal() if colon else kind in ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class _Algo:
    critics: Count
    policy_delay: Count
    target_noise: NonNegative
    target_noise_clip: NonNegative


@dataclass(frozen=True)
class TD3Algo(_Algo):
    name: Literal["td3", "ddpg"]


@dataclass(frozen=True)
class TD7Algo(_Algo):
    name: Literal["td7"]
    embedding: Count
    encoder_lr: Positive
    critic_activation: Activation
    target_every: Count
    policy_checkpoints: bool
    checkpoint_episodes: Count
    checkpoint_after: Whole
    checkpoint_reset: Rate


@dataclass(frozen=True)
class Env:
    id: str
    kwargs: dict[str, Any]
    max_episode_steps: Count | None
    wrappers: list[str | Target]
    action_low: float | list[Any] | None
    action_high: float | list[Any] | None
    num_envs: Count
    subprocess: bool


@dataclass(frozen=True)
class Network:
    hidden: Annotated[list[Count], Rule("one width or more, such as [256,256]", bool)]
    activation: Activation
    layer_norm: bool
    normalize_obs: bool
    actor: Target | None
    critic: Target | None


@dataclass(frozen=True)
class Hparams:
    gamma: Fraction
    tau: Rate
    batch_size: Count
    buffer_size: Count
    actor_lr: Positive
    critic_lr: Positive
    actor_weight_decay: NonNegative
    critic_weight_decay: NonNegative
    warmup_steps: Whole
    update_every: Count
    updates_per_step: Count
    n_step: Count


@dataclass(frozen=True)
class _Noise:
    sigma: NonNegative
    final_sigma: NonNegative | None
    decay_steps: Count | None


@dataclass(frozen=True)
class Noise(_Noise):
    name: Literal["gaussian", "pink"]


@dataclass(frozen=True)
class OUNoise(_Noise):
    name: Literal["ou"]
    theta: Positive
    dt: Positive


@dataclass(frozen=True)
class UniformReplay:
    name: Literal["uniform"]


@dataclass(frozen=True)
class LAPReplay:
    name: Literal["lap"]
    alpha: Fraction


@dataclass(frozen=True)
class HERReplay:
    name: Literal["her"]
    goals: Count


@dataclass(frozen=True)
class Eval:
    every: Count
    episodes: Whole
    seed: Whole
    max_steps: Count
    video: bool


@dataclass(frozen=True)
class Checkpoint:
    every: Whole
    replay_episode: bool


@dataclass(frozen=True)
class Log:
    every: Count


@dataclass(frozen=True)
class Settings:
    algo: TD3Algo | TD7Algo
    env: Env
    network: Network
    hparams: Hparams
    noise: Noise | OUNoise
    replay: UniformReplay | LAPReplay | HERReplay
    eval: Eval
    checkpoint: Checkpoint
    log: Log
    steps: Count
    stop_at_return: float | None
    seed: Whole
    device: Annotated[str, Rule("auto, cpu, cuda, cuda:N or mps", _is_device)]
    precision: Literal["auto", "fp32", "bf16"]
    threads: Annotated[int, Rule("from 1 to 1024", lambda n: 1 <= n <= 1024)]
    graphs: bool
    out: str | None
    jobs: Count

    @property
    def capacity(self) -> int:
        """The replay buffer's rows: no more than the run will fill."""
        steps = -(-self.steps // self.env.num_envs) * self.env.num_envs
        copies = 1 + self.replay.goals if self.replay.name == "her" else 1
        return min(self.hparams.buffer_size, steps * copies)


@dataclass(frozen=True)
class EvalCommand:
    policy: Literal["latest", "best"]
    episodes: Count
    seed: Whole
    video: bool


@dataclass(frozen=True)
class ExportCommand:
    policy: Literal["latest", "best"]
    to: str | None


@dataclass(frozen=True)
class ReportCommand:
    to: str | None


# These say where and how a run is carried out, not which experiment it is.
OPERATIONAL = (
    "out",
    "jobs",
    "device",
    "threads",
    "graphs",
    "env.subprocess",
    "eval.video",
    "checkpoint.every",
    "checkpoint.replay_episode",
    "log.every",
)

# These may also change when a run is resumed. A name that ends in a dot stands for a group.
ADJUSTABLE = (
    *OPERATIONAL,
    "steps",
    "stop_at_return",
    "precision",
    "eval.",
    "env.kwargs.",
    "env.max_episode_steps",
    "algo.policy_delay",
    "algo.target_noise",
    "algo.target_noise_clip",
    "algo.encoder_lr",
    "hparams.actor_lr",
    "hparams.critic_lr",
    "hparams.actor_weight_decay",
    "hparams.critic_weight_decay",
    "hparams.tau",
    "hparams.batch_size",
    "hparams.update_every",
    "hparams.updates_per_step",
    "noise.sigma",
    "noise.final_sigma",
    "noise.decay_steps",
)


def dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by the keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def experiment(config: Mapping[str, Any]) -> str:
    """The same text for any two configs that differ only in how they are carried out."""
    return repr(sorted(item for item in dotted(config).items() if item[0] not in OPERATIONAL))


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], apart_from: tuple[str, ...] = ()
) -> list[str]:
    """Each key that differs, as "key: old -> new"."""
    before, after = dotted(old), dotted(new)
    groups = tuple(name for name in apart_from if name.endswith("."))
    return [
        f"{key}: {before.get(key)} -> {after.get(key)}"
        for key in before | after
        if repr(before.get(key)) != repr(after.get(key))  # a NaN among the kwargs equals itself
        and key not in apart_from
        and not key.startswith(groups)
    ]
