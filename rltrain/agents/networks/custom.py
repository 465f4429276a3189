"""Builds the user's own actor or critic and checks that it keeps the contract."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rltrain.agents.networks.mlp import seen_by_actor
from rltrain.support.errors import BadInput
from rltrain.support.imports import instantiate

ROWS = 64


def custom_actor(
    spec: dict[str, Any],
    obs_size: int,
    action_size: int,
    maker: Callable[..., nn.Module] | None = None,
) -> nn.Module:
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
    """SAC's actor."""
    actor = _build(spec, "network.actor", obs_size, action_size, maker)
    if (shape := _probe(actor, torch.randn(ROWS, obs_size)).shape) != (ROWS, 2 * action_size):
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
            f"network.critic returns shape {list(value.shape)} for {ROWS} rows. "
            f"Its forward(obs, action) must return [{ROWS}, {outputs}]."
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
