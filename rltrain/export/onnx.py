"""Writes a policy as one ONNX file, and checks the file against the policy."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rltrain.agents.xqc import with_norms_folded
from rltrain.control.controller import TaskPolicy
from rltrain.export.check import Player, verify
from rltrain.policy.history import Frames
from rltrain.policy.policy import Policy
from rltrain.support import files
from rltrain.support.arrays import converted
from rltrain.support.errors import missing_extra
from rltrain.support.files import make_folder, replacing


class _Deployed(nn.Module):
    """From raw observations to actions in the environment's units."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        actions = policy.actions
        self.network = with_norms_folded(policy.network)
        self.shape, self.history = actions.low.shape, policy.history
        self.centre, self.radius = _constant(actions.centre), _constant(actions.radius)
        self.low, self.high = map(_constant, actions.float32_bounds())

    def forward(self, observation: Tensor) -> Any:
        obs = observation.flatten(1)
        # There is no earlier action to hold, and a plausible one would hide the fault.
        is_finite = _is_finite(obs).reshape(-1, *[1] * len(self.shape))
        return torch.where(is_finite, self.in_units(self.network(obs)), torch.nan)

    def in_units(self, action: Tensor) -> Tensor:
        scaled = self.centre + self.radius * action
        return scaled.maximum(self.low).minimum(self.high).reshape(-1, *self.shape)


class _DeployedWithHistory(_Deployed):
    """Its state is a flag that the episode has begun, the last input and the last action.

    As in C, a row that is not finite gets the last action, and its state stays as it was.
    """

    def forward(self, observation: Tensor, state: Tensor) -> Any:  # type: ignore[override]
        history, obs = self.history, observation.flatten(1)
        has_begun, before, last_action = state.split([1, history.size, history.action_size], dim=1)
        if isinstance(history, Frames):
            first = obs.repeat(1, 1 + history.length)
        else:
            first = nn.functional.pad(obs, (0, history.size - history.obs_size))
        inputs = torch.where(
            has_begun > 0, torch.cat(history.parts(before, last_action, obs), 1), first
        )
        action = self.network(inputs)
        advanced = torch.cat([torch.ones_like(has_begun), inputs, action], dim=1)
        next_state = torch.where(_is_finite(advanced), advanced, state)
        return self.in_units(next_state[:, -history.action_size :]), next_state


class _DeployedTask(nn.Module):
    """Its state is that of controllers/service.py."""

    def __init__(self, policy: TaskPolicy) -> None:
        super().__init__()
        self.network = with_norms_folded(policy.network)
        self.service = converted(policy.service, _constant)

    def forward(self, observation: Tensor, state: Tensor) -> Any:
        next_state = self.service.step(state, observation, self.network)
        return self.service.action(next_state), next_state


def _is_finite(rows: Tensor) -> Tensor:
    """A column of flags. More runtimes have a comparison than have IsNaN and IsInf."""
    return (rows.abs() <= torch.finfo(torch.float32).max).all(dim=1, keepdim=True)


def state_size(policy: Policy) -> int:
    """0 if the policy has no history."""
    if isinstance(policy, TaskPolicy):
        return policy.service.size
    return 1 + policy.history.size + policy.actions.size if policy.history.length else 0


def _constant(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def input_shape(policy: Policy) -> tuple[int, ...]:
    """A Box keeps its shape; anything else is flattened as Gymnasium does it."""
    first, *others = policy.observations.parts
    is_box = isinstance(first.space, spaces.Box) and not first.path and not others
    return (is_box and first.space.shape) or (policy.observations.size,)


def export(policy: Policy, to: Path) -> float:
    """Returns the largest difference from the policy, as a share of the action range."""
    if not all(find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise missing_extra("An ONNX file", "export")
    files.refuse_to_overwrite([to])
    model = files.sealed(_model(policy))
    play = _player(policy, model)
    difference = max(verify(policy, play, rows, "ONNX model") for rows in (1, 8))
    make_folder(to.parent, "to")
    with replacing(to) as partial:
        partial.write_bytes(model)
    return difference


def _model(policy: Policy) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    module: Any = _Deployed
    inputs, results = {"observation": input_shape(policy)}, ["action"]
    if policy.memory.length:
        module = _DeployedTask if isinstance(policy, TaskPolicy) else _DeployedWithHistory
        inputs["state"] = (state_size(policy),)
        results.append("next_state")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module(policy).eval(),
            tuple(torch.zeros(2, *shape) for shape in inputs.values()),
            input_names=list(inputs),
            output_names=results,
            dynamic_shapes=({0: "batch"},) * len(inputs),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(_metadata(policy))
    return program.model_proto.SerializeToString()


def _metadata(policy: Policy) -> dict[str, str]:
    assert policy.usage is not None
    facts = {
        "observations": policy.observations.describe(),
        **policy.usage._asdict(),
        "constant_entries": policy.constant_entries(),
    }
    return {"checksum": files.BLANK_SEAL} | {key: json.dumps(v) for key, v in facts.items()}


def _player(policy: Policy, model: bytes) -> Player:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def play(observations: np.ndarray) -> np.ndarray:
        rows, size, actions = observations.shape[1], state_size(policy), []
        state = {"state": np.zeros((rows, size), np.float32)} if size else {}
        for obs in observations:
            shaped = obs.reshape(rows, *input_shape(policy))
            action, *next_state = session.run(None, {"observation": shaped} | state)
            state = dict(zip(state, next_state, strict=True))
            actions.append(action.reshape(rows, -1))
        return np.array(actions)

    return play
