"""Writes a policy as one ONNX file, once onnxruntime has shown that the file acts as it does."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from rltrain.export.deployment import Deployment, Exported
from rltrain.policy.policy import Policy
from rltrain.support import files
from rltrain.support.errors import missing_extra

BATCH_SIZES = (1, 8)  # The check tries two, to show that the model takes any number of rows.


def export(deployment: Deployment, to: Path) -> float:
    """Returns the largest difference from the policy, as a share of the action range."""
    if not all(find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise missing_extra("An ONNX file", "export")
    files.refuse_to_overwrite([to])
    model = files.sealed(_convert(deployment))
    exported = _load(deployment, model)
    difference = max(deployment.verify(exported, rows, "ONNX model") for rows in BATCH_SIZES)
    files.make_folder(to.parent, "to")
    with files.replacing(to) as partial:
        partial.write_bytes(model)
    return difference


def input_shape(policy: Policy) -> tuple[int, ...]:
    """Returns one observation's shape. A Box keeps its own, and any other space is flattened."""
    first, *others = policy.observations.parts
    if isinstance(first.space, spaces.Box) and first.space.shape and not first.path and not others:
        return first.space.shape
    return (policy.observations.size,)


def _convert(deployment: Deployment) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    inputs = {"observation": input_shape(deployment.policy)}
    outputs = ["action"]
    if deployment.state_size:
        inputs["state"] = (deployment.state_size,)
        outputs.append("next_state")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployment.onnx_module().eval(),
            tuple(torch.zeros(2, *shape) for shape in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=({0: "batch"},) * len(inputs),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # These hold stack traces, with the paths of this machine.
    program.model.metadata_props.update(_metadata(deployment))
    return program.model_proto.SerializeToString()


def _metadata(deployment: Deployment) -> dict[str, str]:
    policy = deployment.policy
    assert policy.usage is not None
    facts = {
        "observations": policy.observations.describe(),
        **policy.usage._asdict(),
        "constant_entries": policy.constant_entries(),
    }
    if deployment.statement():
        facts["law"] = deployment.statement()
    return {"checksum": files.BLANK_SEAL} | {key: json.dumps(fact) for key, fact in facts.items()}


def _load(deployment: Deployment, model: bytes) -> Exported:
    """Returns a function that plays episodes with the model in onnxruntime."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    shape = input_shape(deployment.policy)
    state_size = deployment.state_size

    def play(observations: np.ndarray) -> np.ndarray:
        rows = observations.shape[1]
        state = np.zeros((rows, state_size), np.float32)
        actions = []
        for obs in observations:
            inputs = {"observation": obs.reshape(rows, *shape)}
            if state_size:
                action, state = session.run(None, inputs | {"state": state})
            else:
                (action,) = session.run(None, inputs)
            actions.append(action.reshape(rows, -1))
        return np.array(actions)

    return play
