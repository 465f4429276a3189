"""Adam and target networks, which hold a network's parameters as one vector.

    m = beta1 m + (1 - beta1) g,  v = beta2 v + (1 - beta2) g^2
    w -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon)     (Kingma and Ba, 2015)
    target += tau * (w - target)

With one vector, each of these is one pass over a network, and not one for each layer.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

ALIGNMENT = 16  # Each parameter starts on a cache line of 16 floats, for vectorised kernels.
EPSILON = 1e-8  # torch.optim.Adam has the same default.
CUDA_PIECES = 32  # CUDA's fused kernel gives each tensor few blocks, so the vector is cut up.
Network = TypeVar("Network", bound=nn.Module)


def _gather(parameters: list[nn.Parameter]) -> tuple[Tensor, list[slice]]:
    """Turns the parameters into views of one new vector."""
    places = []
    size = 0
    for parameter in parameters:
        places.append(slice(size, size + parameter.numel()))
        size += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
    vector = parameters[0].new_zeros(size)
    for parameter, place in zip(parameters, places, strict=True):
        parameter.data = vector[place].view(parameter.shape).copy_(parameter.detach())
    return vector, places


def _trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


class Adam(nn.Module):
    """`torch.optim.Adam` on one vector. It is a module, so that its moments are saved.

    `torch.optim` is avoided because it imports the compiler stack, seconds of start-up.
    """

    steps: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        lr_share: Tensor | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        """`lr_share` multiplies the rate. It is a tensor, so a compiled graph sees it change."""
        super().__init__()
        self.lr = lr
        self.weight_decay = weight_decay
        self.beta1, self.beta2 = betas
        self.max_grad_norm = max_grad_norm
        self.lr_share = lr_share
        self.trained = _trainable(network)
        self.vector, self.places = _gather(self.trained)
        self.grad = torch.zeros_like(self.vector)
        for parameter, place in zip(self.trained, self.places, strict=True):
            parameter.grad = self.grad[place].view(parameter.shape)
        self.register_buffer("steps", self.vector.new_zeros((), dtype=torch.float32))
        self.register_buffer("mean", torch.zeros_like(self.vector))
        self.register_buffer("square", torch.zeros_like(self.vector))
        self.fused = hasattr(torch, "_fused_adam_") and (self.grad.is_cpu or self.grad.is_cuda)
        piece = len(self.vector)
        if not self.grad.is_cpu:
            piece = (piece // (CUDA_PIECES * ALIGNMENT) + 1) * ALIGNMENT
        self.pieces = [t.split(piece) for t in (self.vector, self.grad, self.mean, self.square)]

    def minimize(self, loss: Tensor, also: "Adam | None" = None) -> None:
        """Steps down the gradient of `loss`. `also` is another optimiser that steps with it."""
        optimizers = [self, also] if also else [self]
        for optimizer in optimizers:
            optimizer.grad.zero_()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    def step(self) -> None:
        """Steps down the gradient that is in `grad`."""
        if self.max_grad_norm is not None:
            norm = (self.grad * self.grad).sum().sqrt()
            self.grad.mul_((self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        steps = self.steps.add_(1)
        lr: Any = self.lr if self.lr_share is None else self.lr_share * self.lr
        if not self.fused:
            self._plain_step(lr)
            return
        vector, grad, mean, square = self.pieces
        torch._fused_adam_(
            vector,
            grad,
            mean,
            square,
            [],
            [steps] * len(vector),
            lr=lr,
            beta1=self.beta1,
            beta2=self.beta2,
            weight_decay=self.weight_decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )

    def _plain_step(self, lr: Tensor | float) -> None:
        grad = self.grad.add(self.vector, alpha=self.weight_decay)
        self.mean.lerp_(grad, 1 - self.beta1)
        self.square.lerp_(grad.square(), 1 - self.beta2)
        steps = self.steps.to(grad.dtype)
        scale = (self.square / (1 - self.beta2**steps)).sqrt_().add_(EPSILON)
        self.vector.addcdiv_(self.mean / (1 - self.beta1**steps) * -lr, scale)

    def restart(self, renewed: list[nn.Parameter], targets: list["TargetNetwork"]) -> None:
        """Forgets the moments of parameters that have new values, and copies those to targets."""
        pairs = zip(self.trained, self.places, strict=True)
        places = [place for parameter, place in pairs if any(parameter is p for p in renewed)]
        if len(places) == len(self.places):
            self.steps.zero_()
        vectors = [self.vector]
        for target in targets:  # A target comes after the one that it follows.
            if any(target.leader is vector for vector in vectors):
                vectors.append(target.vector)
        for place in places:
            self.mean[place].zero_()
            self.square[place].zero_()
            for vector in vectors[1:]:
                vector[place].copy_(self.vector[place])

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """In the block, gradients pass through the network but none is kept for its weights."""
        for parameter in self.trained:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in self.trained:
                parameter.requires_grad = True


class TargetNetwork(nn.Module, Generic[Network]):
    """An untrained copy of a network. It follows the network, or another copy of it."""

    def __init__(self, network: Network, follows: "Adam | TargetNetwork") -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        self.vector, _ = _gather(_trainable(self.network))
        self.network.requires_grad_(False)
        self.leader = follows.vector
        self.buffer_pairs = list(zip(self.network.buffers(), network.buffers(), strict=True))

    def forward(self, *inputs: Any) -> Tensor:
        return self.network(*inputs)

    def outputs(self, *inputs: Any) -> Tensor:
        """Returns all the outputs of target critics."""
        critics: Any = self.network
        return critics.outputs(*inputs)

    def train(self, mode: bool = True) -> Self:
        """A target gives the same answer each time: no dropout, no batch statistics."""
        return super().train(False)

    def follow(self, tau: float) -> None:
        """Moves the share `tau` of the way; 1 is an exact copy."""
        self.vector.lerp_(self.leader, tau)
        for mine, theirs in self.buffer_pairs:
            mine.copy_(theirs)


@contextmanager
def deaf_to_rounding(agent: nn.Module) -> Iterator[None]:
    """Makes Adam ignore rounding, so that two ways to compute an update can be compared.

    Adam makes a full step of a gradient that is only rounding, as that of a bias before batch norm
    is. With a floor under its second moments it does not.
    """
    squares = [module.square for module in agent.modules() if isinstance(module, Adam)]
    saved = [square.clone() for square in squares]
    for square in squares:
        square.clamp_(min=1e-10)
    try:
        yield
    finally:
        for square, before in zip(squares, saved, strict=True):
            square.copy_(before)
