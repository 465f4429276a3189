"""A trained policy: raw observations in, actions that the environment accepts out."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import nn

from rltrain import storage
from rltrain.envs.actions import Actions
from rltrain.envs.observations import Observations
from rltrain.errors import BadInput, RunFailed
from rltrain.files import user_path
from rltrain.networks.actor_critic import Actor
from rltrain.networks.custom import custom_actor
from rltrain.networks.embedded import EmbeddedActor, EncodedActor, StateEncoder
from rltrain.networks.normalizer import Normalizer
from rltrain.seeding import borrowed_torch_generator
from rltrain.settings import Network, TD7Algo

FILES = {"latest": "policy.safetensors", "best": "best.safetensors"}
ONE_AT_A_TIME = "Give the policy one observation, as the environment returns it, and no batch."
ActorClass = Callable[..., nn.Module]


def controller(normalizer: nn.Module, actor: nn.Module) -> nn.Module:
    """The network from flat raw observations to actions in [-1, 1]."""
    return nn.Sequential(OrderedDict(normalizer=normalizer, actor=actor))


class Policy:
    """Runs on the CPU in fp32, whatever it was trained on."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        network: Network,
        td7: TD7Algo | None,
        actor_class: ActorClass | None = None,
    ) -> None:
        self.observations, self.actions = observations, actions
        self.architecture = {"network": asdict(network), "td7": td7 and asdict(td7)}
        self.step = 0
        sizes = (observations.size, actions.size)
        actor: nn.Module
        with borrowed_torch_generator(0):
            if td7:
                zs = StateEncoder(observations.size, network, td7)
                actor = EncodedActor(zs, EmbeddedActor(*sizes, network, td7))
            elif network.actor:
                actor = custom_actor(network.actor, *sizes, actor_class)
            else:
                actor = Actor(*sizes, network)
        normalizer = Normalizer(observations.size) if network.normalize_obs else nn.Identity()
        self.network = controller(normalizer, actor).requires_grad_(False).eval()

    def __call__(self, observation: Any) -> np.ndarray:
        try:
            flat = self.observations.flatten(observation, ONE_AT_A_TIME)
        except RunFailed as error:
            raise BadInput(str(error)) from None
        return self.actions.scale(self.act(flat))

    def act(self, flat_obs: np.ndarray) -> np.ndarray:
        """The action in [-1, 1]."""
        return self.network(torch.from_numpy(flat_obs[None])).numpy()[0]

    def state_dict(self) -> dict[str, Any]:
        """A snapshot: what a policy file holds."""
        weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        spaces = {"observations": self.observations.describe(), "actions": self.actions.describe()}
        return {"step": self.step, **self.architecture, **spaces, "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.network.load_state_dict(state["weights"])


def load_policy(path: str | PathLike[str], actor: ActorClass | None = None) -> Policy:
    """Opens a policy file, or a run folder's latest policy. It imports nothing the file names.

    The result maps one raw observation to one action. If the run used `network.actor`,
    pass that class as `actor`.
    """
    file = user_path(path)
    if file.is_dir():
        file /= FILES["latest"]
    state = storage.load(file, "policy")
    network = Network(**state["network"])
    if network.actor and actor is None:
        raise BadInput(
            f"{file} holds weights for your class {network.actor['_target_']!r}, and loading never "
            "imports code. Import the class and pass it: load_policy(path, actor=YourActor)."
        )
    if actor is not None and not network.actor:
        raise BadInput(f"{file} uses rltrain's own actor. Call load_policy without actor=.")
    observations = Observations.from_description(state["observations"])
    actions = Actions.from_description(state["actions"])
    td7 = TD7Algo(**state["td7"]) if state["td7"] else None
    policy = Policy(observations, actions, network, td7, actor)
    try:
        policy.load_state_dict(state)
    except RuntimeError as error:
        raise BadInput(f"{file} does not fit the actor class. Use it as trained. {error}") from None
    return policy
