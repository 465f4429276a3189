"""Every setting, with its type, its range and whether it may change when a run is resumed.

The default values are in configs/. fields.py explains the four resume rules.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rltrain.config.fields import Rule, adjustable, ending, fixed, operational

Count = Annotated[int, Rule("at least 1", lambda n: n >= 1)]
Whole = Annotated[int, Rule("at least 0", lambda n: n >= 0)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
if TYPE_CHECKING:  # a run puts a number in place of "auto" before any of its parts reads it
    Discount = float
else:
    Discount = Fraction | Literal["auto"]
Rate = Annotated[float, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)]
Widths = Annotated[list[Count], Rule("one width or more, such as [256,256]", bool)]
Activation = Literal["relu", "elu", "tanh", "silu", "gelu", "leaky_relu"]
# A class and its keyword arguments: {"_target_": "module.Class", "width": 64}.
UserClass = Annotated[
    dict[str, Any],
    Rule("a mapping with _target_: module.Class", lambda d: isinstance(d.get("_target_"), str)),
]


MOST_EPISODES = 100_000


def within(lowest: int, highest: int) -> Rule:
    return Rule(f"from {lowest:,} to {highest:,}", lambda n: lowest <= n <= highest)


Jobs = Annotated[int, within(1, 1_024)]


def _is_device(name: str) -> bool:
    kind, colon, index = name.partition(":")
    return kind == "cuda" and index.isdecimal() if colon else kind in ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class AnyAlgo:
    critics: Count = fixed()
    _target_: str | None = fixed(earlier=None)
    kwargs: dict[str, Any] = adjustable(earlier={})  # the keys of that class


@dataclass(frozen=True)
class TD3Family(AnyAlgo):
    policy_delay: Count = adjustable()
    target_noise: NonNegative = adjustable()
    target_noise_clip: NonNegative = adjustable()


@dataclass(frozen=True)
class TD3Algo(TD3Family):
    name: Literal["td3", "ddpg"] = fixed()


@dataclass(frozen=True)
class TD3BCAlgo(TD3Family):
    name: Literal["td3_bc"] = fixed()
    alpha: NonNegative = adjustable()


@dataclass(frozen=True)
class TD7Algo(TD3Family):
    name: Literal["td7"] = fixed()
    embedding: Count = fixed()
    encoder_lr: Positive = adjustable()
    critic_activation: Activation = fixed()
    target_every: Count = fixed()
    policy_checkpoints: bool = fixed()
    checkpoint_episodes: Count = fixed()
    checkpoint_after: Whole = fixed()
    checkpoint_reset: Rate = fixed()


@dataclass(frozen=True)
class SACFamily(AnyAlgo):
    policy_delay: Count = adjustable(earlier=1)
    initial_alpha: Positive = fixed()
    target_entropy: float | None = adjustable()


@dataclass(frozen=True)
class SACAlgo(SACFamily):
    name: Literal["sac"] = fixed()


@dataclass(frozen=True)
class XQCAlgo(SACFamily):
    name: Literal["xqc"] = fixed()
    critic_width: Count = fixed()
    atoms: Annotated[int, within(2, 255)] = fixed()


@dataclass(frozen=True)
class DrQv2Algo(AnyAlgo):
    name: Literal["drqv2"] = fixed()
    channels: Count = fixed()
    strides: Annotated[list[Count], Rule("one stride or more, such as [2,1]", bool)] = fixed()
    trunk: Count = fixed()
    padding: Whole = adjustable()
    noise_clip: NonNegative = adjustable()


@dataclass(frozen=True)
class APGAlgo:
    _target_: str | None = fixed(earlier=None)  # train.yaml has these two, which must stay empty
    kwargs: dict[str, Any] = adjustable(earlier={})
    name: Literal["apg"] = fixed()


Algo = TD3Algo | TD3BCAlgo | TD7Algo | SACAlgo | XQCAlgo | DrQv2Algo | APGAlgo


@dataclass(frozen=True)
class Env:
    id: str = fixed()
    kwargs: dict[str, Any] = adjustable()
    max_episode_steps: Count | None = adjustable()
    wrappers: list[str | UserClass] = fixed()
    train_kwargs: dict[str, Any] = adjustable(earlier={})
    train_wrappers: list[str | UserClass] = fixed(earlier=[])
    history: Annotated[int, within(0, 100)] = fixed(earlier=0)
    critic_only: list[str] = fixed(earlier=[])
    keep_info: list[str] = fixed(earlier=[])
    pixels: Annotated[int, within(12, 1_024)] | None = fixed(earlier=None)
    frames: Annotated[int, within(1, 100)] = fixed(earlier=1)
    action_repeat: Annotated[int, within(1, 1_000)] = fixed(earlier=1)
    action_low: float | list[Any] | None = fixed()
    action_high: float | list[Any] | None = fixed()
    success: Literal["last", "any"] = adjustable(earlier="last")
    on_error: Literal["stop", "skip_episode"] = operational(earlier="stop")
    num_envs: Annotated[int, within(1, 4_096)] = fixed()
    subprocess: bool = operational()
    # A control task's keys, which task.py reads. Its PID is tuned for them, so they cannot change.
    plant: str | None = fixed(earlier=None)
    output: str | None = fixed(earlier=None)
    dt: Positive | None = fixed(earlier=None)
    duration: Positive | None = fixed(earlier=None)
    states: dict[str, Any] = fixed(earlier={})
    inputs: dict[str, Any] = fixed(earlier={})
    outputs: dict[str, Any] = fixed(earlier={})
    disturbances: dict[str, Any] = fixed(earlier={})
    parameters: dict[str, Any] = fixed(earlier={})
    spread: Annotated[float, Rule("from 0 to 4", lambda x: 0 <= x <= 4)] | None = fixed(
        earlier=None
    )

    @property
    def exists(self) -> bool:
        return self.id != "none"

    @property
    def wanted_length(self) -> int | None:
        """`max_episode_steps`, which counts the plant's steps, in the policy's."""
        return self.max_episode_steps and -(-self.max_episode_steps // self.action_repeat)


@dataclass(frozen=True)
class Network:
    hidden: Widths = fixed()
    activation: Activation = fixed()
    layer_norm: bool = fixed()
    critic_layer_norm: bool = fixed(earlier=False)
    normalize_obs: bool = fixed()
    actor: UserClass | None = fixed()
    critic: UserClass | None = fixed()

    @property
    def has_users_class(self) -> bool:
        return bool(self.actor or self.critic)


@dataclass(frozen=True)
class Hparams:
    gamma: Discount = fixed()
    tau: Rate = adjustable()
    batch_size: Count = adjustable()
    buffer_size: Count = fixed()
    actor_lr: Positive = adjustable()
    critic_lr: Positive = adjustable()
    actor_weight_decay: NonNegative = adjustable()
    critic_weight_decay: NonNegative = adjustable()
    warmup_steps: Whole = fixed()
    critic_warmup: Whole = fixed(earlier=0)
    update_every: Count = adjustable()
    updates_per_step: Count = adjustable()
    n_step: Count = fixed()
    reward_scale: Positive | Literal["auto"] = fixed(earlier=1.0)
    lr_schedule: Literal["constant", "linear", "cosine"] = adjustable(earlier="constant")
    max_grad_norm: Positive | None = adjustable(earlier=None)
    smoothness: NonNegative = fixed(earlier=0.0)
    cloning: NonNegative = adjustable(earlier=0.0)


@dataclass(frozen=True)
class _Noise:
    sigma: NonNegative = adjustable()
    final_sigma: NonNegative | None = adjustable()
    decay_steps: Count | None = adjustable()


@dataclass(frozen=True)
class Noise(_Noise):
    name: Literal["gaussian", "pink", "uneven"] = fixed()


@dataclass(frozen=True)
class OUNoise(_Noise):
    name: Literal["ou"] = fixed()
    theta: Positive = fixed()
    dt: Positive = fixed()


@dataclass(frozen=True)
class UniformReplay:
    name: Literal["uniform"] = fixed()


@dataclass(frozen=True)
class LAPReplay:
    name: Literal["lap"] = fixed()
    alpha: Fraction = fixed()


@dataclass(frozen=True)
class HERReplay:
    name: Literal["her"] = fixed()
    goals: Annotated[int, within(1, 1_000)] = fixed()


AnyReplay = UniformReplay | LAPReplay | HERReplay


ColumnName = str | int


@dataclass(frozen=True)
class Data:
    path: str | None = adjustable(earlier=None)  # a checksum guards the contents
    share: Rate = adjustable(earlier=0.5)
    past_actions: bool | Literal["auto"] = fixed(earlier=True)
    observation: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    action: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    reward: ColumnName | None = fixed(earlier=None)
    episode: ColumnName | None = fixed(earlier=None)
    terminated: ColumnName | None = fixed(earlier=None)
    truncated: ColumnName | None = fixed(earlier=None)
    time: ColumnName | None = fixed(earlier=None)
    next_observation: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    missing: list[float | str] = fixed(earlier=[])
    encoding: str | None = fixed(earlier=None)


@dataclass(frozen=True)
class Eval:
    every: Count = adjustable()
    episodes: Annotated[int, within(0, MOST_EPISODES)] = adjustable()
    seed: Whole = adjustable()
    max_steps: Count = adjustable()
    video: bool = operational()
    baseline: str | None = operational(earlier=None)


@dataclass(frozen=True)
class Checkpoint:
    every: Whole = operational()
    replay_episode: bool = operational()
    keep_policies: bool = operational(earlier=False)


@dataclass(frozen=True)
class Log:
    every: Count = operational()
    to: list[Literal["wandb", "mlflow"]] = operational(earlier=[])
    notes: str | None = operational(earlier=None)
    label: str | None = operational(earlier=None)


@dataclass(frozen=True)
class Settings:
    algo: Algo
    env: Env
    network: Network
    hparams: Hparams
    noise: Noise | OUNoise | None  # None for an algorithm that adds none
    replay: AnyReplay
    data: Data
    eval: Eval
    checkpoint: Checkpoint
    log: Log
    init_from: str | None = fixed(earlier=None)
    steps: Count = ending()
    stop_at_return: float | None = ending()
    seed: Whole = fixed()
    device: Annotated[str, Rule("auto, cpu, cuda, cuda:N or mps", _is_device)] = operational()
    precision: Literal["auto", "fp32", "bf16"] = adjustable()
    threads: Annotated[int, within(1, 1_024)] = operational()
    backend: Literal["auto", "native", "torch"] = operational(earlier="auto")
    graphs: bool = operational()
    out: str | None = operational()
    jobs: Jobs = operational()
