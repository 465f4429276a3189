"""What the rest of rltrain asks of an algorithm, and what the algorithms share.

An update is traced once, and then runs as a compiled graph without its Python. So an update must
have fixed shapes, work in place and read no tensor on the host. Whatever differs from one update
to the next goes in its `Phase`, or in a tensor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rltrain.agents.networks import Critics, make_critic
from rltrain.agents.optimizer import Adam, TargetNetwork
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Hparams, Network, TD3Family
from rltrain.policy.pictures import Picture
from rltrain.policy.policy import Spaces
from rltrain.replay.transitions import Batch, Steps
from rltrain.support.errors import BadInput
from rltrain.support.state import Stateful

Metrics = dict[str, Tensor]
ErrorLoss = Callable[[Tensor], Tensor]  # It squares each TD error, or gives LAP's Huber loss.
ActorClass = Callable[..., nn.Module]  # It builds the user's own actor.
# hparams.cloning fades over this many updates, which is about what a new critic needs.
CLONING_UPDATES = 100_000


class NetworkSpec(NamedTuple):
    """Everything that decides the shapes of an agent's networks. A policy file stores it too."""

    obs_size: int
    action_size: int
    algo: Any  # This is the algorithm's own section of the settings.
    network: Network
    picture: Picture | None = None  # Only an algorithm that sees pictures has one.
    critic_only: int = 0  # This many entries at the observation's end are hidden from the actor.

    @classmethod
    def of(cls, spaces: Spaces, algo: Any, network: Network) -> "NetworkSpec":
        memory = spaces.memory
        return cls(memory.size, spaces.actions.size, algo, network, spaces.picture, memory.hidden)


class Footprint(NamedTuple):
    """Roughly how many numbers an agent's networks hold, for the memory check."""

    weights: int
    activations: int  # These are counted for one transition of a batch.

    @classmethod
    def of(cls, networks: int, widths: list[int]) -> "Footprint":
        """Returns the footprint of several perceptrons with these widths, from input to output."""
        weights = sum(a * b for a, b in pairwise(widths))
        return cls(networks * weights, networks * sum(widths[:-1]))


class Phase(NamedTuple):
    """What an update does besides training the critics. Each phase is compiled once."""

    actor: bool
    targets: bool


class Selection(Stateful):
    """Picks the policy that is evaluated and saved. This one always picks the live policy."""

    DELAY = ""  # A message adds this to the steps that come before the first update.

    def __init__(self, policy: nn.Module) -> None:
        self.policy = policy

    def observe(self, steps: Steps | None, before: int, total: int, earned: int) -> int:
        """Sees the run go from step `before` to `total`. Returns the updates to make now.

        Those steps have `earned` some updates, which a selection may hold back while it judges
        the policy. `steps` is None in a run that plays no environment.
        """
        return earned

    def weights(self) -> dict[str, Tensor]:
        """Returns the weights of the policy that is picked."""
        return self.policy.state_dict()

    def complete(self, policy: Any) -> None:
        """Gives the `Policy` with those weights whatever else was picked, such as its verdict."""


class Agent(nn.Module, ABC):
    """An agent is a module, so that `state_dict()` holds every network, target and optimiser."""

    METRICS: tuple[str, ...] = ("loss/critic", "loss/actor", "q/mean")
    ACTOR_LOSS_IS_MINUS_Q = True  # Such a loss is logged in the environment's units.
    LARGEST_VALUE: float | None = None  # Its critics cannot give a larger value than this.
    HAS_OWN_CRITICS = False  # Such critics cannot take `critic_outputs`.
    UNUSED_HOOKS: tuple[str, ...] = ()  # Its update does not call these hooks.
    actor_optimizer: Adam
    critic_outputs = 1  # A variant's critics may give several numbers, such as quantiles.

    def __init__(
        self,
        spec: NetworkSpec,
        hparams: Hparams,
        error_loss: ErrorLoss,
        generator: torch.Generator,
        like: Tensor,
    ) -> None:
        super().__init__()
        self.algo = spec.algo
        self.hparams = hparams
        self.error_loss = error_loss
        self.generator = generator
        self.has_own_schedule = type(self).before_update is not Agent.before_update
        rates_change = self.has_own_schedule or hparams.lr_schedule != "constant"
        self.lr_share = like.new_ones(()) if rates_change else None
        # NumPy writes one number faster than torch does.
        self.host_lr_share = None
        if self.lr_share is not None and like.is_cpu:
            self.host_lr_share = self.lr_share.numpy()
        self.cloning = like.new_tensor(hparams.cloning)
        self.network = spec.network
        self.like = like
        self.obs_size = spec.obs_size
        self.action_size = spec.action_size
        self.update_number = like.new_ones((), dtype=torch.int64)
        if hparams.min_q == "after_termination":
            self.has_terminated = nn.Buffer(like.new_zeros(()))
        self.logged: Metrics = {}
        self.build(spec, like)
        self.built_in_attributes = frozenset([*vars(self), "built_in_attributes"])
        self.build_extras()
        self.to(like.device)

    def build_extras(self) -> None:
        """A variant makes its further networks here, with their optimisers and targets."""

    def before_update(self, number: int, progress: float) -> None:
        """A variant follows its schedules and resets its networks here, by changing tensors.

        This runs outside the compiled graph, so it may branch. `number` counts the updates from 1,
        and `progress` runs from 0 to 1 over the steps after warm-up.
        """

    def update_extras(self, batch: Batch) -> None:
        """A variant trains its further networks here, after each of the algorithm's own updates."""

    def q_value(self, outputs: Tensor) -> Tensor:
        """Makes one Q of a critic's several outputs, which lie along the last axis."""
        return outputs.mean(dim=-1)

    def make_critics(self, count: int, outputs: int = 1) -> Critics:
        """Returns new critics of the shape that the `network` keys give."""
        shape = self.obs_size, self.action_size, self.network, outputs
        members = (make_critic(*shape) for _ in range(count))
        # This is a lambda, since a copy of a method would take a copy of the agent along.
        return Critics(members, (lambda x: self.q_value(x)) if outputs > 1 else None).to(self.like)

    def target_of(self, network: nn.Module) -> TargetNetwork:
        """Returns a copy that can follow the network. The network must have its optimiser."""
        first = next((p for p in network.parameters() if p.requires_grad), None)
        for optimizer in self.modules():
            if isinstance(optimizer, Adam) and optimizer.trained[0] is first:
                return TargetNetwork(network, follows=optimizer)
        raise BadInput(
            "target_of needs a trained network. First store its self.optimizer() in an attribute "
            "of self."
        )

    @torch.no_grad()
    def reinitialize(self, network: nn.Module) -> None:
        """Gives a network or a layer new weights, and restarts its optimiser and its targets."""
        for layer in network.modules():
            reset = getattr(layer, "reset_parameters", None)
            if reset:
                reset()
        followers = [module for module in self.modules() if isinstance(module, TargetNetwork)]
        for optimizer in self.modules():
            if isinstance(optimizer, Adam):
                optimizer.restart(list(network.parameters()), followers)

    def log(self, name: str, value: Tensor | float) -> None:
        """Adds the value's mean to the run's curves. A variant's loss may call this."""
        self.logged[name] = torch.as_tensor(value).detach().float().mean()

    def optimizer(self, network: nn.Module, lr: float, weight_decay: float = 0.0) -> Adam:
        """Returns an Adam that follows `hparams.lr_schedule` and `hparams.max_grad_norm`."""
        network.to(self.like)
        return Adam(network, lr, weight_decay, self.hparams.max_grad_norm, self.lr_share)

    def set_progress(self, share: float, updates: int) -> None:
        """Updates what depends on time. `share` runs from 0 to 1 over the steps after warm-up."""
        if self.algo._target_:
            self.update_number.fill_(updates + 1)
        if self.hparams.cloning:
            self.cloning.fill_(self.hparams.cloning * max(1 - updates / CLONING_UPDATES, 0))
        if self.host_lr_share is not None:
            self.host_lr_share[()] = share_of_rate(self.hparams, share)
        elif self.lr_share is not None:
            self.lr_share.fill_(share_of_rate(self.hparams, share))

    def set_noise(self, sigma: float) -> None:
        """Tells the agent how large the exploration noise is now. Only DrQ-v2 uses that."""

    def note_terminations(self, batch: Batch) -> None:
        """Tells `combine` whether this batch, or an earlier one, had a termination."""
        if self.hparams.min_q == "after_termination":
            self.has_terminated.clamp_(min=(batch.discount == 0).to(self.like).amax())

    def combine(self, values: Tensor) -> Tensor:
        """Makes one value of the critics' [critics, batch], as `hparams.min_q` says.

        The minimum keeps a policy that can fall from trusting one critic's error. Where nothing
        terminates, it only slows learning, so SimbaV2 drops it there too.
        """
        if self.hparams.min_q == "always":
            return values.amin(dim=0)
        return torch.where(self.has_terminated > 0, values.amin(dim=0), values.mean(dim=0))

    def penalties(self, batch: Batch) -> Tensor | float:
        """Returns what `hparams.smoothness` and `hparams.cloning` add to the actor's loss."""
        h = self.hparams
        total: Tensor | float = 0.0
        if not (h.smoothness or h.cloning):
            return total
        policy = self.policy()
        if h.smoothness:
            change = policy(batch.successor) - policy(batch.obs)
            total = h.smoothness * (change * change).mean()
        if h.cloning:
            with torch.no_grad():  # The weight follows Q's size, so Q's units do not matter.
                weight = self.cloning * self.value(batch.obs, batch.action).abs().mean()
            gap = policy(batch.obs) - batch.action
            total = total + weight * (gap * gap).mean()
        return total

    @abstractmethod
    def build(self, spec: NetworkSpec, like: Tensor) -> None:
        """Makes the networks, their optimisers and their targets.

        A network starts on the CPU, for the same weights anywhere, and then moves `.to(like)`.
        """

    @abstractmethod
    def phase(self, update: int) -> Phase:
        """Returns the phase of the n-th update, counted from 1."""

    @abstractmethod
    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        """Makes one update. Returns the metrics, and the TD errors as [critics, batch]."""

    @abstractmethod
    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        """Returns the first critic's Q."""

    @abstractmethod
    def policy(self) -> nn.Module:
        """Returns the live network from observations to actions."""

    def behaviour(self) -> nn.Module:
        """Returns the network that acts in training. A stochastic one gives its distribution."""
        return self.policy()

    def selection(self, policy: nn.Module) -> Selection:
        """Returns what picks the weights of `policy` that are evaluated and saved."""
        return Selection(policy)

    @classmethod
    @abstractmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        """Returns a new network like `policy()`, into which saved weights can be loaded."""

    @classmethod
    @abstractmethod
    def footprint(cls, spec: NetworkSpec) -> Footprint:
        """Estimates the agent's need of memory, before anything is built."""


def agent_class(name: str) -> type[Agent]:
    """Imports the class of the algorithm with this name."""
    return resolve_name(ALGORITHMS[name].agent)


def share_of_rate(hparams: Hparams, progress: float) -> float:
    """Returns the factor that hparams.lr_schedule puts on the learning rates."""
    if hparams.lr_schedule == "constant":
        return 1.0
    left = 1 - progress
    if hparams.lr_schedule == "cosine":
        left = (1 + math.cos(math.pi * progress)) / 2
    return hparams.final_lr_share + (1 - hparams.final_lr_share) * left


def smooth(action: Tensor, algo: TD3Family, generator: torch.Generator) -> Tensor:
    """Applies target policy smoothing: clipped noise for each transition and dimension."""
    if algo.target_noise == 0:
        return action
    noise = torch.empty_like(action).normal_(0, algo.target_noise, generator=generator)
    return (action + noise.clamp(-algo.target_noise_clip, algo.target_noise_clip)).clamp(-1, 1)


def global_generator(device: torch.device | None) -> torch.Generator:
    """Returns the generator that `nn` modules draw from on this device."""
    if device is not None and device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    if device is not None and device.type == "mps":
        return torch.mps._get_default_mps_generator()  # torch has no public name for it.
    return torch.default_generator


@contextmanager
def borrowed_torch_generator(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's global generator, then puts it back."""
    generator = global_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
