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
    """The class of [your own agent](own-algorithm.md)."""
    kwargs: dict[str, Any] = adjustable(earlier={})
    """Your agent's own keys, which are set as `algo.NAME`."""


@dataclass(frozen=True)
class TD3Family(AnyAlgo):
    policy_delay: Count = adjustable()
    """The number of critic updates for each update of the actor and of TD3's target networks."""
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
    """The weight of Q against the logged action. `auto` gives 2.5, or 0.1 with
    `hparams.reward_scale=auto`."""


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
    """The number of updates between hard copies of the target networks."""
    policy_checkpoints: bool = fixed()
    """Whether the best policy so far is evaluated and saved, rather than the current one. Updates
    then wait for an episode's end or 10,000 steps, so a last, unfinished episode gets none."""
    checkpoint_episodes: Count = fixed()
    """The episodes that assess a policy late in training. Before that, one episode does."""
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
    """The width of the critics' layers. They have as many layers as the actor."""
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
    """The environment, which `env=` sets: a Gymnasium id, `module:Id`, or `module:name` for a class
    or a function."""
    kwargs: dict[str, Any] = adjustable()
    """The environment's keyword arguments, which are set as `env.kwargs.NAME`."""
    max_episode_steps: Count | None = adjustable()
    """A time limit that replaces the registered one."""
    wrappers: list[str | UserClass] = fixed()
    """Gymnasium wrappers, innermost first. Each is `module.Class`, or `{_target_: module.Class,
    ...}` with arguments."""
    train_kwargs: dict[str, Any] = adjustable(earlier={})
    """Keyword arguments that override `env.kwargs` in training, but not in evaluation."""
    train_wrappers: list[str | UserClass] = fixed(earlier=[])
    """Wrappers that go around `env.wrappers` in training, but not in evaluation."""
    history: Annotated[int, within(0, 100)] = fixed(earlier=0)
    """The number of [past steps](environments.md#delays-and-unmeasured-speeds) that the policy also
    sees, up to 100."""
    critic_only: list[str] = fixed(earlier=[])
    """The [parts of a `Dict` observation](environments.md#help-that-only-training-gets) that only
    the critics see."""
    keep_info: list[str] = fixed(earlier=[])
    """The numbers from `info` that the replay buffer keeps for [your agent](own-algorithm.md).
    `a/b` names a nested one."""
    pixels: Annotated[int, within(12, 1_024)] | None = fixed(earlier=None)
    """If set, the observation is [the rendered image](pixels.md), at this size."""
    frames: Annotated[int, within(1, 100)] = fixed(earlier=1)
    """The number of images that the policy sees at once."""
    action_repeat: Annotated[int, within(1, 1_000)] = fixed(earlier=1)
    """The number of simulator steps for which each action is repeated."""
    action_low: float | list[Any] | None = fixed()
    """A lower bound that narrows the action space: one number, or one for each dimension."""
    action_high: float | list[Any] | None = fixed()
    """An upper bound, in the same form."""
    success: Literal["last", "any"] = adjustable(earlier="last")
    """Whether an episode succeeds if `info` says so at its `last` step, or at `any` step."""
    on_error: Literal["stop", "skip_episode"] = operational(earlier="stop")
    """What happens [when the simulator fails](environments.md#when-the-simulator-fails): `stop` or
    `skip_episode`."""
    num_envs: Annotated[int, within(1, 4_096)] = fixed()
    """The number of [environments that step together](vector-environments.md), up to 4,096."""
    subprocess: bool = operational()
    """Whether each environment runs in a process of its own. That allows 512 of them at most."""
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
    """The widths of the hidden layers, in the actor and in each critic."""
    activation: Activation = fixed()
    """`relu`, `elu`, `tanh`, `silu`, `gelu` or `leaky_relu`."""
    layer_norm: bool = fixed()
    """Whether each hidden layer has layer normalisation before its activation."""
    critic_layer_norm: bool = fixed(earlier=False)
    """Whether the critics alone have layer normalisation."""
    normalize_obs: bool = fixed()
    """Whether observations are [standardised](choosing.md#scaling)."""
    actor: UserClass | None = fixed()
    """[Your own class](own-algorithm.md#your-own-network) for the actor."""
    critic: UserClass | None = fixed()
    """Your own class for the critics."""

    @property
    def has_users_class(self) -> bool:
        return bool(self.actor or self.critic)


@dataclass(frozen=True)
class Hparams:
    gamma: Discount = fixed()
    """The discount factor. `auto` gives 1 - 5 / the episode's length, within 0.95 to 0.99. Without
    a time limit or a log, up to three random episodes show that length."""
    tau: Rate = adjustable()
    """The share by which each target network moves towards its online network at an update."""
    batch_size: Count = adjustable()
    """The transitions in a minibatch, or with `algo=apg` the simulated episodes. `auto` gives 64
    with several updates a step, and otherwise 128. With many environments it gives 128, but 256
    once `hparams.update_every` is 16, and 512 once that is 128."""
    buffer_size: Count = fixed()
    """The capacity of the replay buffer. `auto` gives a third of `steps`, up to a million. It gives
    at least 100 episodes (10,000 to 50,000 steps), and 250 steps for each environment."""
    recency: NonNegative = fixed(earlier=0.0)
    """The bias of sampling towards new transitions. A transition's probability is its rank, counted
    from the oldest, to this power, so 0 is uniform. `auto` gives 2, but 0 with LAP, images or a log
    alone."""
    actor_lr: Positive = adjustable()
    """Adam's learning rate for the actor. `auto` gives 1e-3, or 1e-4 with `init_from`."""
    critic_lr: Positive = adjustable()
    """Adam's learning rate for the critics. `auto` gives 2e-3 for TD3 and otherwise 1e-3, or 3e-4
    with `init_from`."""
    actor_weight_decay: NonNegative = adjustable()
    """An L2 penalty on the actor's weights, as in `torch.optim.Adam`."""
    critic_weight_decay: NonNegative = adjustable()
    """The same penalty on the critics' weights."""
    warmup_steps: Whole = fixed()
    """The first steps, which have random actions and no updates. `auto` gives a twentieth of
    `steps`, up to 10,000 or, if that is more, 50 for each environment."""
    critic_warmup: Whole = fixed(earlier=0)
    """The first updates, which train only the critics. `auto` gives 0. With `init_from` it gives 2
    / tau / (1 - gamma^n), up to 10,000 or a third of the run."""
    update_every: Count = adjustable()
    """The number of steps between rounds of updates. `auto` gives 1. With many environments it
    gives a quarter of their number, or less if the run would have under 10,000 updates."""
    updates_per_step: Count = adjustable()
    """The number of updates in each round. `auto` gives 2 for TD3, DDPG, SAC and XQC, but 1 for the
    others or with many environments."""
    n_step: Count = fixed()
    """The number of rewards that are summed before bootstrapping, up to 1,000 with a log or images.
    `auto` gives 3, or 1 with HER."""
    min_q: Literal["always", "after_termination"] = fixed(earlier="always")
    """When the target takes the minimum of the critics: `always`, or `after_termination`, which
    takes their mean until some episode has terminated. `auto` gives the second for TD3, SAC and
    XQC, unless they learn from a log."""
    reward_scale: Positive | Literal["auto"] = fixed(earlier=1.0)
    """A factor on the rewards inside the learner, or [`auto`](choosing.md#scaling)."""
    lr_schedule: Literal["constant", "linear", "cosine"] = adjustable(earlier="constant")
    """The learning rates' schedule: `constant`, or a `linear` or `cosine` decay from the end of
    warm-up to `steps`."""
    final_lr_share: Fraction = adjustable(earlier=0.0)
    """The share of each learning rate that is left at the end of that decay."""
    max_grad_norm: Positive | None = adjustable(earlier=None)
    """The norm at which each optimiser's gradient is clipped."""
    tanh_penalty: NonNegative = adjustable(earlier=0.0)
    """The weight, in the actor's loss, of its mean squared output before the tanh. `auto` gives
    0.003 for the built-in actor of TD3 and DDPG, and otherwise 0."""
    smoothness: NonNegative = fixed(earlier=0.0)
    """The weight, in the actor's loss, of the mean squared change of its action between successive
    observations. Actions count in [-1, 1], and Q is in scaled rewards."""
    cloning: NonNegative = adjustable(earlier=0.0)
    """The weight of behaviour cloning in the actor's loss, relative to the size of Q. It fades to 0
    over 100,000 updates. `auto` gives 0. With `init_from` it gives 0.5 if the critics carry over,
    and otherwise 10."""


@dataclass(frozen=True)
class _Noise:
    sigma: NonNegative = adjustable()
    """The noise's standard deviation, for actions that are scaled to [-1, 1]. `auto` gives 0.6, but
    0.3 on a real machine and 0.1 with `init_from`."""
    final_sigma: NonNegative | None = adjustable()
    """The value at which a linear decay of `noise.sigma` ends."""
    decay_steps: Count | None = adjustable()
    """The length of that decay, from the end of warm-up. `auto` gives the rest of the run."""


@dataclass(frozen=True)
class Noise(_Noise):
    name: Literal["gaussian", "pink", "holding"] = fixed()


@dataclass(frozen=True)
class OUNoise(_Noise):
    name: Literal["ou"] = fixed()
    theta: Positive = fixed()
    """The rate at which the Ornstein-Uhlenbeck process returns to zero."""
    dt: Positive = fixed()
    """The time step of that process."""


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
    """The relabelled transitions that are stored for each step. They count towards
    `hparams.buffer_size`."""


AnyReplay = UniformReplay | LAPReplay | HERReplay


@dataclass(frozen=True)
class Data:
    path: str | None = adjustable(earlier=None)  # A checksum guards the log's contents.
    """The [log](logs.md) to learn from."""
    share: Rate = adjustable(earlier=0.5)
    """The share of each minibatch that is drawn from `data.path`."""
    past_actions: bool | Literal["auto"] = fixed(earlier=True)
    """Whether a policy that learns from a log alone [sees the actions in its
    history](logs.md#learn-from-the-logs-actions). With the default, `auto`, the log decides."""
    observation: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    """The [columns](formats.md#logs) that the policy sees. null means `observation_0` and so on."""
    action: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    """The columns that the policy sets. null means `action_0` and so on."""
    reward: ColumnName | None = fixed(earlier=None)
    """The reward's column, or a formula for the reward. null means `reward`."""
    episode: ColumnName | None = fixed(earlier=None)
    """The column that marks a new episode. null means `episode`, if there is one."""
    terminated: ColumnName | None = fixed(earlier=None)
    """The column that marks a termination. null means `terminated`, if there is one."""
    truncated: ColumnName | None = fixed(earlier=None)
    """The column that marks a time limit. null means `truncated`, if there is one."""
    time: ColumnName | None = fixed(earlier=None)
    """The column with the time, or `none`. With null, rltrain looks for it."""
    next_observation: list[ColumnName] | ColumnName | None = fixed(earlier=None)
    """The columns that hold each row's successor, so that rows may be in any order."""
    missing: list[float | str] = fixed(earlier=[])
    """The values that mean a gap, such as -9999."""
    encoding: str | None = fixed(earlier=None)
    """The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""


@dataclass(frozen=True)
class Eval:
    every: Count = adjustable()
    """The steps between evaluations. A run also ends with one. `auto` gives 5,000, or with many
    environments the steps of 5,000 updates."""
    episodes: Annotated[int, within(0, MOST_EPISODES)] = adjustable()
    """The episodes in an evaluation. 0 turns evaluation off."""
    interim_steps: Count | None = operational(earlier=None)
    """An evaluation before the last [ends early](curves.md#evaluation), once it has played this
    many steps and two episodes. `auto` gives 2,000, or null if you set `eval.every`,
    `eval.episodes` or a baseline."""
    seed: Whole = adjustable()
    """The reset seed of the first evaluation episode. Later episodes count up from it, whatever
    `seed` is."""
    max_steps: Count = adjustable()
    """The step at which an evaluation episode is cut, if it has no time limit."""
    video: bool = operational()
    """Whether each evaluation adds a GIF to TensorBoard. It needs the `video` extra."""
    baseline: str | None = operational(earlier=None)
    """A [baseline controller](commands.md#eval) to score beside the policy. A task has `pid` and
    `lqg`."""

    def interim_episodes(self, length: float) -> int:
        """Returns how many episodes of this mean length an evaluation before the last one plays."""
        if not (self.interim_steps and length):
            return self.episodes
        return min(max(math.ceil(self.interim_steps / length), 2), self.episodes)


@dataclass(frozen=True)
class Checkpoint:
    every: Whole = operational()
    """The steps between checkpoints, which also come every 10 minutes. 0 saves only at the end and
    on signals. `auto` gives 50,000, or with many environments the steps of that many updates."""
    replay_episode: bool = operational()
    """Whether a resume restores the episode in progress, by repeating its actions."""
    keep_policies: bool = operational(earlier=False)
    """Whether the policy of every evaluation is kept."""


@dataclass(frozen=True)
class Log:
    every: Count = operational()
    """The steps that each point in TensorBoard averages. `auto` gives 1,000, or with many
    environments the steps of that many updates."""
    to: list[Literal["wandb", "mlflow"]] = operational(earlier=[])
    """The [trackers](sweeps.md#trackers) to log to: `wandb`, `mlflow` or both."""
    notes: str | None = operational(earlier=None)
    """Your notes, for TensorBoard and the trackers."""
    label: str | None = operational(earlier=None)
    """The name of this setting in reports. `+experiment=NAME` sets it."""
    preset: str | None = operational(earlier=None)
    """The preset's name, which reports put after the algorithm's."""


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
    """The folder of [a run to start from](logs.md#start-from-another-run)."""
    steps: Count = ending()
    """The run's length in transitions, over all environments. With `algo=td3_bc` or `algo=apg` it
    counts updates."""
    stop_at_return: float | None = ending()
    """The evaluation return at which the run ends early."""
    callbacks: list[str | UserClass] = ending(earlier=[])
    """[Your classes](python.md#callbacks) that see episodes and evaluations: `module.Class`, or
    `{_target_: module.Class, ...}` with arguments."""
    seed: Whole = fixed()
    """The seed of the weights, the noise, the sampling and the training episodes."""
    device: Annotated[str, Rule("auto, cpu, cuda, cuda:N or mps", _is_device)] = operational()
    """[`auto`](performance.md#gpu), `cpu`, `cuda`, `cuda:N` or `mps`."""
    precision: Literal["auto", "fp32", "bf16"] = adjustable()
    """`fp32`, [`bf16`](performance.md#precision), or `auto`, which is fp32."""
    threads: Annotated[int, within(1, 1_024)] = operational()
    """The CPU threads for the update. With the native backend, their number changes no result."""
    backend: Literal["auto", "native", "torch"] = operational(earlier="auto")
    """How the CPU runs an update: `native` [compiles](performance.md#the-compiler) it, and `torch`
    calls torch. `auto` is native, except with images or `graphs=false`."""
    graphs: bool = operational()
    """Whether the update is traced once and then run as a compiled graph. false is for
    debugging."""
    out: str | None = operational()
    """The run's or the sweep's [folder](configuration.md#folders). null makes a new one under
    `outputs/`."""
    jobs: Jobs = operational()
    """The number of a sweep's runs that train at the same time."""
    own: dict[str, Any] = fixed(earlier={})
    """[Your own keys](configuration.md#your-own-keys), which are set as `+NAME=VALUE`."""
    auto: list[str] | None = operational(earlier=None)
    """The keys whose numbers rltrain chose. It writes this list, and you cannot set it."""
