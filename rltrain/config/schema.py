"""Every setting, with its type, range and meaning, and whether it may change on resume.

The default values are in configs/. parse.py explains the four resume rules. scripts/list-keys
makes the manual's page of keys from all this, so the links here lead to pages in docs/.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rltrain.config.parse import Rule, adjustable, ending, fixed, operational

MOST_EPISODES = 100_000  # More episodes than this are taken for a typing error.
# A task file sets these keys and sections of `env`.
TASK_KEYS = ("plant", "output", "dt", "duration", "spread", "max_step")
TASK_SECTIONS = ("states", "inputs", "outputs", "disturbances", "parameters")

Count = Annotated[int, Rule("at least 1", lambda n: n >= 1)]
Whole = Annotated[int, Rule("at least 0", lambda n: n >= 0)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
if TYPE_CHECKING:  # A run puts a number in place of "auto" before any of its parts reads it.
    Discount = float
else:
    Discount = Fraction | Literal["auto"]
Rate = Annotated[float, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)]
Widths = Annotated[list[Count], Rule("one width or more, such as [256,256]", bool)]
Activation = Literal["relu", "elu", "tanh", "silu", "gelu", "leaky_relu"]
ColumnName = str | int
# This names a class and its keyword arguments: {"_target_": "module.Class", "width": 64}.
UserClass = Annotated[
    dict[str, Any],
    Rule("a mapping with _target_: module.Class", lambda d: isinstance(d.get("_target_"), str)),
]


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def within(lowest: int, highest: int) -> Rule:
    return Rule(f"from {lowest:,} to {highest:,}", lambda n: lowest <= n <= highest)


Jobs = Annotated[int, within(1, 1_024)]


def _is_device(name: str) -> bool:
    kind, colon, index = name.partition(":")
    if colon:
        return kind == "cuda" and index.isdecimal()
    return kind in ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class AnyAlgo:
    critics: Count = fixed()
    """The number of critics. `hparams.min_q` says how the target combines them."""
    _target_: str | None = fixed(earlier=None)
    """[Your own agent](own-algorithm.md)."""
    kwargs: dict[str, Any] = adjustable(earlier={})
    """Your agent's own keys, which are set as `algo.NAME`."""


@dataclass(frozen=True)
class TD3Family(AnyAlgo):
    policy_delay: Count = adjustable()
    """The critic updates for each update of the actor, and of TD3's targets."""
    target_noise: NonNegative = adjustable()
    """The standard deviation of the smoothing noise on the target action."""
    target_noise_clip: NonNegative = adjustable()
    """The limit at which the smoothing noise is clipped."""


@dataclass(frozen=True)
class TD3Algo(TD3Family):
    name: Literal["td3", "ddpg"] = fixed()


@dataclass(frozen=True)
class TD3BCAlgo(TD3Family):
    name: Literal["td3_bc"] = fixed()
    alpha: NonNegative = adjustable()
    """The weight of Q against the logged action."""


@dataclass(frozen=True)
class TD7Algo(TD3Family):
    name: Literal["td7"] = fixed()
    embedding: Count = fixed()
    """The size of the state and state-action embeddings, zs and zsa."""
    encoder_lr: Positive = adjustable()
    """Adam's learning rate for the encoder."""
    critic_activation: Activation = fixed()
    """The activation in the critics and the encoder; the actor uses `network.activation`."""
    target_every: Count = fixed()
    """Updates between hard copies of the targets."""
    policy_checkpoints: bool = fixed()
    """Evaluate and save the best policy so far rather than the live one. Updates then wait for an
    episode's end, or 10,000 steps; those of a last, unfinished episode are not made."""
    checkpoint_episodes: Count = fixed()
    """The episodes that assess a policy late in training; before that, one episode does."""
    checkpoint_after: Whole = fixed()
    """The update from which `algo.checkpoint_episodes` applies."""
    checkpoint_reset: Rate = fixed()
    """The factor that scales the best score down at `algo.checkpoint_after`."""


@dataclass(frozen=True)
class SACFamily(AnyAlgo):
    policy_delay: Count = adjustable(earlier=1)
    initial_alpha: Positive = fixed()
    """The initial entropy temperature. It is learnt at `hparams.actor_lr`."""
    target_entropy: float | None = adjustable()
    """The entropy that the temperature aims for. null is minus the number of actions for SAC, and
    half of that for XQC."""


@dataclass(frozen=True)
class SACAlgo(SACFamily):
    name: Literal["sac"] = fixed()


@dataclass(frozen=True)
class XQCAlgo(SACFamily):
    name: Literal["xqc"] = fixed()
    critic_width: Count = fixed()
    """The width of the critics' layers, which are as many as the actor's."""
    atoms: Annotated[int, within(2, 255)] = fixed()
    """The atoms of a critic's distribution."""


@dataclass(frozen=True)
class DrQv2Algo(AnyAlgo):
    name: Literal["drqv2"] = fixed()
    channels: Count = fixed()
    """The channels of each convolution."""
    strides: Annotated[list[Count], Rule("one stride or more, such as [2,1]", bool)] = fixed()
    """A stride for each 3x3 convolution."""
    trunk: Count = fixed()
    """The number of features that the actor and the critics read from the encoder."""
    padding: Whole = adjustable()
    """The largest random shift, in pixels."""
    noise_clip: NonNegative = adjustable()
    """The limit of the noise inside an update."""


@dataclass(frozen=True)
class APGAlgo:
    _target_: str | None = fixed(earlier=None)  # train.yaml has these two; both must stay empty.
    kwargs: dict[str, Any] = adjustable(earlier={})
    name: Literal["apg"] = fixed()


Algo = TD3Algo | TD3BCAlgo | TD7Algo | SACAlgo | XQCAlgo | DrQv2Algo | APGAlgo


@dataclass(frozen=True)
class Env:
    id: str = fixed()
    """Set by `env=`. An id, `module:Id`, or `module:name` of a class or function."""
    kwargs: dict[str, Any] = adjustable()
    """Passed to the environment as plain Python values."""
    max_episode_steps: Count | None = adjustable()
    """Replaces the registered time limit."""
    wrappers: list[str | UserClass] = fixed()
    """Innermost first: `module.Class`, or `{_target_: module.Class, ...}` with arguments."""
    train_kwargs: dict[str, Any] = adjustable(earlier={})
    """Merged over `env.kwargs` in training only."""
    train_wrappers: list[str | UserClass] = fixed(earlier=[])
    """Added outside `env.wrappers` in training only."""
    history: Annotated[int, within(0, 100)] = fixed(earlier=0)
    """The policy also sees the [last N steps](environments.md#delays-and-unmeasured-speeds), up to
    100."""
    critic_only: list[str] = fixed(earlier=[])
    """[Parts of a `Dict`](environments.md#help-that-only-training-gets) that only the critics
    see."""
    keep_info: list[str] = fixed(earlier=[])
    """Numbers from `info` that replay keeps for [your agent](own-algorithm.md); `a/b` is a nested
    one."""
    pixels: Annotated[int, within(12, 1_024)] | None = fixed(earlier=None)
    """Observe [the rendered picture](pixels.md), at this size."""
    frames: Annotated[int, within(1, 100)] = fixed(earlier=1)
    """Pictures that the policy sees at once."""
    action_repeat: Annotated[int, within(1, 1_000)] = fixed(earlier=1)
    """Repeats each action for this many steps."""
    action_low: float | list[Any] | None = fixed()
    """Narrows the action space from below: one number, or one for each dimension."""
    action_high: float | list[Any] | None = fixed()
    """Narrows the action space from above, in the same way."""
    success: Literal["last", "any"] = adjustable(earlier="last")
    """An episode succeeds if `info` says so at its `last` step, or at `any`."""
    on_error: Literal["stop", "skip_episode"] = operational(earlier="stop")
    """Or `skip_episode`: [go on past a simulator's
    failure](environments.md#when-the-simulator-fails)."""
    num_envs: Annotated[int, within(1, 4_096)] = fixed()
    """The environments that step together, each with its own noise: separate ones, or [a vector
    environment](batches.md)."""
    subprocess: bool = operational()
    """Step each environment in a process of its own."""
    # control/task.py reads a control task's keys. Its bases are tuned for them, so none can change.
    plant: str | None = fixed(earlier=None)
    """A [task file's](task-file.md) key, as are `env.output`, `env.dt`, `env.duration`,
    `env.max_step`, `env.states`, `env.inputs`, `env.outputs`, `env.disturbances`,
    `env.parameters` and `env.spread`."""
    output: str | None = fixed(earlier=None)
    dt: Positive | None = fixed(earlier=None)
    duration: Positive | None = fixed(earlier=None)
    max_step: Positive | None = fixed(earlier=None)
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
        """`max_episode_steps`, which counts the environment's steps, in the policy's steps."""
        if self.max_episode_steps is None:
            return None
        return -(-self.max_episode_steps // self.action_repeat)


@dataclass(frozen=True)
class Network:
    hidden: Widths = fixed()
    """Widths of the hidden layers."""
    activation: Activation = fixed()
    """`relu`, `elu`, `tanh`, `silu`, `gelu` or `leaky_relu`."""
    layer_norm: bool = fixed()
    """Layer norm before each hidden activation."""
    critic_layer_norm: bool = fixed(earlier=False)
    """Layer norm in the critics alone."""
    normalize_obs: bool = fixed()
    """[Standardises observations](choosing.md#presets)."""
    actor: UserClass | None = fixed()
    """[Your own class](own-algorithm.md#your-own-network), in place of the shape above."""
    critic: UserClass | None = fixed()
    """Your own class for the critics."""

    @property
    def has_users_class(self) -> bool:
        return bool(self.actor or self.critic)


@dataclass(frozen=True)
class Hparams:
    gamma: Discount = fixed()
    """The discount factor."""
    tau: Rate = adjustable()
    """The share by which the target networks move towards the live ones."""
    batch_size: Count = adjustable()
    """The transitions in an update; with `algo=apg`, the closed-loop simulations."""
    buffer_size: Count = fixed()
    """The most transitions that replay holds; no more are allocated than the run fills."""
    recency: NonNegative = fixed(earlier=0.0)
    """A transition is drawn in proportion to its rank, from the oldest, to this power. 0 is
    uniform."""
    actor_lr: Positive = adjustable()
    """Adam's learning rate for the actor."""
    critic_lr: Positive = adjustable()
    """Adam's learning rate for the critics."""
    actor_weight_decay: NonNegative = adjustable()
    """An L2 penalty on the actor's weights, as in `torch.optim.Adam`."""
    critic_weight_decay: NonNegative = adjustable()
    """The same penalty on the critics' weights."""
    warmup_steps: Whole = fixed()
    """Steps with random actions and no updates."""
    critic_warmup: Whole = fixed(earlier=0)
    """The first updates, which train only the critics."""
    update_every: Count = adjustable()
    """Steps between rounds of updates."""
    updates_per_step: Count = adjustable()
    """Updates in each round."""
    n_step: Count = fixed()
    """Rewards summed before bootstrapping; 1,000 at most with a log or pictures."""
    min_q: Literal["always", "after_termination"] = fixed(earlier="always")
    """When the smallest of the critics' values counts. With `after_termination`, their mean counts
    until an episode has terminated."""
    reward_scale: Positive | Literal["auto"] = fixed(earlier=1.0)
    """A factor on rewards inside the learner, or [`auto`](choosing.md#presets)."""
    lr_schedule: Literal["constant", "linear", "cosine"] = adjustable(earlier="constant")
    """`linear` and `cosine` lower every rate between the end of warm-up and `steps`."""
    final_lr_share: Fraction = adjustable(earlier=0.0)
    """The share of each rate that is left at the end of that schedule."""
    max_grad_norm: Positive | None = adjustable(earlier=None)
    """Shrinks each optimiser's gradient to this length at most."""
    tanh_penalty: NonNegative = adjustable(earlier=0.0)
    """The weight, in TD3's or DDPG's actor loss, of the mean squared output before the tanh."""
    smoothness: NonNegative = fixed(earlier=0.0)
    """The weight, in the actor's loss, of the mean squared change of its action between successive
    observations. Actions count in [-1, 1], and Q with the reward scale."""
    cloning: NonNegative = adjustable(earlier=0.0)
    """The weight, in the actor's loss and relative to the size of Q, of its squared distance from
    the batch's actions. It fades to 0 over 100,000 updates."""


@dataclass(frozen=True)
class _Noise:
    sigma: NonNegative = adjustable()
    """The noise's standard deviation, for actions that are scaled to [-1, 1]."""
    final_sigma: NonNegative | None = adjustable()
    """The value at which a linear decay of `noise.sigma` ends."""
    decay_steps: Count | None = adjustable()
    """The steps that the decay takes, from the end of warm-up."""


@dataclass(frozen=True)
class Noise(_Noise):
    name: Literal["gaussian", "pink", "holding"] = fixed()


@dataclass(frozen=True)
class OUNoise(_Noise):
    name: Literal["ou"] = fixed()
    theta: Positive = fixed()
    """The pull towards zero."""
    dt: Positive = fixed()
    """The time step."""


@dataclass(frozen=True)
class UniformReplay:
    name: Literal["uniform"] = fixed()


@dataclass(frozen=True)
class LAPReplay:
    name: Literal["lap"] = fixed()
    alpha: Fraction = fixed()
    """The exponent of the priorities."""


@dataclass(frozen=True)
class HERReplay:
    name: Literal["her"] = fixed()
    goals: Annotated[int, within(1, 1_000)] = fixed()
    """Relabelled copies stored for each step. They count towards `hparams.buffer_size`."""


AnyReplay = UniformReplay | LAPReplay | HERReplay


@dataclass(frozen=True)
class Data:
    path: str | None = adjustable(earlier=None)  # A checksum guards the log's contents.
    """[A log](logs.md)."""
    share: Rate = adjustable(earlier=0.5)
    """The share of each batch that is drawn from `data.path`."""
    past_actions: bool | Literal["auto"] = fixed(earlier=True)
    """Whether a policy that learns from a log alone [sees the actions in its
    history](logs.md#learn-from-the-logs-actions)."""
    observation: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    """The [columns](formats.md#logs) that the controller sees. null is `observation_0` and so
    on."""
    action: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    """The columns that the controller sets. null is `action_0` and so on."""
    reward: ColumnName | None = fixed(earlier=None)
    """The reward's column, or a formula for it. null is `reward`."""
    episode: ColumnName | None = fixed(earlier=None)
    """The column that marks a new episode. null finds one of this name, as for the next two."""
    terminated: ColumnName | None = fixed(earlier=None)
    """The column that marks the task's end."""
    truncated: ColumnName | None = fixed(earlier=None)
    """The column that marks a time limit."""
    time: ColumnName | None = fixed(earlier=None)
    """The clock's column, or `none`. null finds it, or asks."""
    next_observation: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    """The columns that hold each row's successor, so that rows may be in any order."""
    missing: list[float | str] = fixed(earlier=[])
    """Values that mean a gap, such as -9999."""
    encoding: str | None = fixed(earlier=None)
    """The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""


@dataclass(frozen=True)
class Eval:
    every: Count = adjustable()
    """Steps between evaluations; there is one more at the end."""
    episodes: Annotated[int, within(0, MOST_EPISODES)] = adjustable()
    """0 turns evaluation off."""
    interim_steps: Count | None = operational(earlier=None)
    """Before the last, an evaluation [ends early](curves.md#evaluation) once it has played this
    many steps and two episodes."""
    seed: Whole = adjustable()
    """Episode i is reset with this plus i, whatever `seed` is."""
    max_steps: Count = adjustable()
    """Cuts evaluation episodes that have no time limit."""
    video: bool = operational()
    """A GIF in TensorBoard at each evaluation (`video` extra)."""
    baseline: str | None = operational(earlier=None)
    """[A controller](commands.md#eval) to score beside the run; a task has `pid` and `lqg`."""

    def interim_episodes(self, length: float) -> int:
        """Returns how many episodes of this mean length an evaluation before the last one plays."""
        if not (self.interim_steps and length):
            return self.episodes
        return min(max(math.ceil(self.interim_steps / length), 2), self.episodes)


@dataclass(frozen=True)
class Checkpoint:
    every: Whole = operational()
    """Steps between checkpoints, 10 minutes at most; 0 saves only at the end and on signals."""
    replay_episode: bool = operational()
    """On resuming, repeat the episode in progress for as long as the environment repeats itself."""
    keep_policies: bool = operational(earlier=False)
    """Keep the policy of every evaluation."""


@dataclass(frozen=True)
class Log:
    every: Count = operational()
    """Steps that each point in TensorBoard averages."""
    to: list[Literal["wandb", "mlflow"]] = operational(earlier=[])
    """[Trackers](sweeps.md#trackers): `wandb`, `mlflow`."""
    notes: str | None = operational(earlier=None)
    """Text for TensorBoard and the trackers."""
    label: str | None = operational(earlier=None)
    """The setting's name in reports; `+experiment=NAME` sets it."""
    preset: str | None = operational(earlier=None)
    """Whose settings the run starts from. Reports put this after the algorithm's name."""


@dataclass(frozen=True)
class Settings:
    algo: Algo
    env: Env
    network: Network
    hparams: Hparams
    noise: Noise | OUNoise | None  # This is None for an algorithm that adds no noise.
    replay: AnyReplay
    data: Data
    eval: Eval
    checkpoint: Checkpoint
    log: Log
    init_from: str | None = fixed(earlier=None)
    """[Start from another run](logs.md#start-from-another-run)."""
    steps: Count = ending()
    """Transitions in all; updates with `td3_bc` and `apg`."""
    stop_at_return: float | None = ending()
    """End once an evaluation reaches this."""
    callbacks: list[str | UserClass] = ending(earlier=[])
    """[Your classes](python.md#callbacks) that see episodes and evaluations: `module.Class`, or
    `{_target_: module.Class, ...}` with arguments."""
    seed: Whole = fixed()
    """Decides weights, noise, sampling and training episodes."""
    device: Annotated[str, Rule("auto, cpu, cuda, cuda:N or mps", _is_device)] = operational()
    """[`auto`](performance.md#gpu), `cpu`, `cuda`, `cuda:N` or `mps`."""
    precision: Literal["auto", "fp32", "bf16"] = adjustable()
    """`auto` (which is fp32), `fp32` or `bf16`; see [performance](performance.md#precision)."""
    threads: Annotated[int, within(1, 1_024)] = operational()
    """CPU threads for the update. With the native backend, their number changes no result."""
    backend: Literal["auto", "native", "torch"] = operational(earlier="auto")
    """How the CPU runs an update: `native` [compiles](performance.md#the-compiler) it, and `torch`
    calls torch. `auto` is native, except with pictures or `graphs=false`."""
    graphs: bool = operational()
    """Trace the update once and run the compiled graph; false is for debugging."""
    out: str | None = operational()
    """The run's or the sweep's [folder](configuration.md#folders); null makes a new one under
    `outputs/`."""
    jobs: Jobs = operational()
    """The runs of a sweep that go at a time."""
    own: dict[str, Any] = fixed(earlier={})
    """[Your own keys](configuration.md#your-own-keys), which are set as `+NAME=VALUE`."""
    auto: list[str] | None = operational(earlier=None)
    """The keys whose numbers rltrain chose. It writes this list, and you cannot set it."""
