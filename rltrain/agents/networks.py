"""The actor and the critics: perceptrons, or the user's own classes, which are checked first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.compiler.capture import is_flushing_denormals
from rltrain.config.schema import Network
from rltrain.support.errors import BadInput
from rltrain.support.imports import instantiate

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "elu": functional.elu_,
    "tanh": torch.tanh_,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "leaky_relu": functional.leaky_relu_,
}
ROWS = 64  # The user's network is tried on a batch of this size.
_uses_bf16 = ContextVar("uses_bf16", default=False)


class MLP(nn.Module):
    """Linear layers of the given sizes. All but the last get the layer norm and activation."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        layer_norm: bool = False,
        raw_input: bool = True,
    ) -> None:
        super().__init__()
        self.linears: Any = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.norms: Any = nn.ModuleList(nn.LayerNorm(size) for size in sizes[1:-1] if layer_norm)
        self.activation = activation
        self.raw_input = raw_input

    def forward(self, x: Tensor) -> Tensor:
        *hidden, output = self.linears
        for i, linear in enumerate(hidden):
            # bf16 is not precise enough for a layer that reads raw input or gives the output.
            is_rounded = _uses_bf16.get() and (i > 0 or not self.raw_input)
            product: Any = Bf16Linear.apply if is_rounded else functional.linear
            x = product(x, linear.weight, linear.bias)
            x = ACTIVATIONS[self.activation](self.norms[i](x) if self.norms else x)
        return functional.linear(x, output.weight, output.bias)


def seen_by_actor(obs: Tensor, size: int) -> Tensor:
    """An actor reads only as many entries as it has inputs. Any others are for the critics."""
    return obs[:, :size] if size < obs.shape[1] else obs


class ActorMLP(MLP):
    """A perceptron that ignores the entries which only the critics may see."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(seen_by_actor(x, self.linears[0].in_features))


class Actor(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network) -> None:
        super().__init__()
        sizes = [obs_size, *network.hidden, action_size]
        self.mlp = ActorMLP(sizes, network.activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(obs).tanh()


@contextmanager
def inputs_of_tanh(actor: nn.Module) -> Iterator[list[Tensor]]:
    """Collects an `Actor`'s outputs before its tanh, so that a penalty needs no second pass."""
    found: list[Tensor] = []
    if not isinstance(actor, Actor):  # The user's own actor hides its tanh.
        yield found
        return
    with actor.mlp.register_forward_hook(lambda mlp, inputs, output: found.append(output)):
        yield found


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network, outputs: int) -> None:
        super().__init__()
        sizes = [obs_size + action_size, *network.hidden, outputs]
        self.mlp = MLP(sizes, network.activation, network.layer_norm or network.critic_layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([obs, action], dim=1))


class Critics(nn.ModuleList):
    """Independent critics. Their values have the shape [critics, batch]."""

    def __init__(
        self, members: Iterable[nn.Module], q_value: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`q_value` makes one value of a row's outputs, where there are several."""
        super().__init__(members)
        self.q_value = q_value or torch.flatten

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([self.q_value(critic(*inputs)) for critic in self])

    def outputs(self, *inputs: Tensor) -> Tensor:
        """Returns every output, as [critics, batch, outputs]."""
        return torch.stack([critic(*inputs).reshape(len(inputs[0]), -1) for critic in self])

    def first(self, *inputs: Tensor) -> Tensor:
        return self.q_value(next(iter(self))(*inputs))


def make_actor(
    obs_size: int, action_size: int, network: Network, maker: Callable[..., nn.Module] | None = None
) -> nn.Module:
    """`maker` stands in for the class that `network.actor` names, which is then not imported."""
    if network.actor:
        return custom_actor(network.actor, obs_size, action_size, maker)
    return Actor(obs_size, action_size, network)


def make_critic(obs_size: int, action_size: int, network: Network, outputs: int = 1) -> nn.Module:
    if network.critic:
        return custom_critic(network.critic, obs_size, action_size, outputs)
    return Critic(obs_size, action_size, network, outputs)


def custom_actor(
    spec: dict[str, Any],
    obs_size: int,
    action_size: int,
    maker: Callable[..., nn.Module] | None = None,
) -> nn.Module:
    """Builds the user's actor, and refuses one whose actions have the wrong shape or range."""
    actor = _build(spec, "network.actor", obs_size, action_size, maker)
    # Large inputs show whether the output is bounded.
    action = _probe(actor, torch.randn(ROWS, obs_size) * torch.logspace(0, 4, ROWS)[:, None])
    if action.shape != (ROWS, action_size):
        raise BadInput(
            f"network.actor returns shape {list(action.shape)} for {ROWS} observations. "
            f"Its forward(obs) must return [{ROWS}, {action_size}]."
        )
    if action.abs().max() > 1:
        raise BadInput(
            "network.actor returns actions outside [-1, 1]. End it with tanh; "
            "rltrain scales the result to the environment's bounds."
        )
    return actor


def custom_gaussian(
    spec: dict[str, Any], obs_size: int, action_size: int, maker: Callable[..., nn.Module] | None
) -> nn.Module:
    """Builds the user's actor for SAC, which gives means and log standard deviations."""
    actor = _build(spec, "network.actor", obs_size, action_size, maker)
    shape = _probe(actor, torch.randn(ROWS, obs_size)).shape
    if shape != (ROWS, 2 * action_size):
        raise BadInput(
            f"network.actor returns shape {list(shape)} for {ROWS} observations. With algo=sac it "
            f"must return [{ROWS}, {2 * action_size}]: a Gaussian's means, and then the logarithms "
            "of its standard deviations, without tanh."
        )
    return actor


def custom_critic(spec: dict[str, Any], obs_size: int, action_size: int, outputs: int) -> nn.Module:
    critic = _build(spec, "network.critic", obs_size, action_size, None)
    value = _probe(critic, torch.randn(ROWS, obs_size), torch.zeros(ROWS, action_size))
    if value.shape != (ROWS, outputs) and (value.shape, outputs) != ((ROWS,), 1):
        raise BadInput(
            f"network.critic returns shape {list(value.shape)} for a batch of {ROWS}. Its "
            f"forward(obs, action) must return [{ROWS}, {outputs}]."
        )
    return critic


def _build(
    spec: dict[str, Any],
    key: str,
    obs_size: int,
    action_size: int,
    maker: Callable[..., nn.Module] | None,
) -> nn.Module:
    network = instantiate(spec, key, obs_size, action_size, maker=maker)
    if not isinstance(network, nn.Module) or not any(p.requires_grad for p in network.parameters()):
        raise BadInput(f"{key}: {spec['_target_']} must be an nn.Module with weights to train.")
    if key == "network.actor":
        network.register_forward_pre_hook(lambda _, inputs: seen_by_actor(inputs[0], obs_size))
    return network.eval()


@torch.no_grad()
def _probe(network: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    output = network(*inputs)
    if not isinstance(output, torch.Tensor):
        name = type(network).__name__
        raise BadInput(f"{name}.forward returns a {type(output).__name__}. Return one tensor.")
    return output


class Arithmetic:
    """Like `torch.autocast`: a block in which denormals are zero, and MLPs perhaps use bf16."""

    def __init__(self, bf16: bool) -> None:
        self.bf16 = bf16

    def __enter__(self) -> None:
        self.token = _uses_bf16.set(self.bf16)
        # Adam's moments of dead units decay into denormals, which some CPUs compute slowly.
        # The flag is put back because the user's simulator shares this thread.
        self.was_flushing = is_flushing_denormals()
        torch.set_flush_denormal(True)

    def __exit__(self, *exception: object) -> None:
        torch.set_flush_denormal(self.was_flushing)
        _uses_bf16.reset(self.token)


class Bf16Linear(torch.autograd.Function):
    """A linear layer for precision=bf16: x W = mean(x) W in fp32 + (x - mean(x)) W in bf16.

    bf16 has 8 significant bits. Rounding whole activations would blur a Q near 1000 by 0.3.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, differences = _split(x)
        rounded = weight.bfloat16()
        ctx.save_for_backward(mean, differences, weight, rounded)
        return _mm(differences, rounded.t()).add_(bias.addmv(weight, mean))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mean_x, x, weight, rounded = ctx.saved_tensors
        rows = len(grad)
        mean_grad, grad = _split(grad)
        for_x = None
        for_weight = None
        for_bias = None
        if ctx.needs_input_grad[0]:
            for_x = _mm(grad, rounded).add_(weight.t().mv(mean_grad))
        if ctx.needs_input_grad[1]:  # The cross terms vanish, since the differences sum to zero.
            for_weight = _mm(grad.t(), x).addmm_(mean_grad[:, None], mean_x[None], alpha=rows)
            for_bias = mean_grad * rows
        return for_x, for_weight, for_bias


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim=0)
    return mean, (x - mean).bfloat16()


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return a.mm(b).float()
