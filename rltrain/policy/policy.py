"""A trained policy: raw observations in, actions that the environment accepts out."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rltrain.agents.base import ActorClass, Blueprint
from rltrain.agents.registry import agent_class
from rltrain.envs.pictures import shrunk
from rltrain.envs.spaces import Spaces
from rltrain.networks.normalizer import Normalizer, normalized
from rltrain.settings.schema import Algo, Env, Network
from rltrain.support.errors import BadInput, RunFailed
from rltrain.support.seeding import borrowed_torch_generator

ONE_AT_A_TIME = "Give the policy one observation, as the environment returns it, and no batch."
ONE_A_ROW = "Give policy.batch a sequence of observations, each as the environment returns it."


class Usage(NamedTuple):
    """What must be done around a policy for it to act as it did in training."""

    action_repeat: int  # the plant's steps for which each action is held
    dt: float | None  # the time between two calls of the policy, if the plant has a `dt`
    wrappers: list[str]  # those that stood between the two, if they changed what passed

    @classmethod
    def of(cls, settings: Env, dt: float | None, wrappers_matter: bool) -> "Usage":
        names = [w if isinstance(w, str) else w["_target_"] for w in settings.wrappers]
        return cls(settings.action_repeat, dt, names if wrappers_matter else [])


class Policy:
    """Runs on the CPU in fp32, whatever it was trained on."""

    def __init__(
        self,
        spaces: Spaces,
        algo: Algo,
        network: Network,
        actor_class: ActorClass | None = None,
    ) -> None:
        self.observations, self.actions, self.history, self.picture = spaces
        self.settings = {"algo": asdict(algo), "network": asdict(network)}
        self.step = 0
        self.usage: Usage | None = None  # a file of format 1 or 2 does not say
        self.reset()
        blueprint = Blueprint(self.history.size, self.actions.size, algo, network, self.picture)
        with borrowed_torch_generator(0):
            actor = agent_class(algo.name).blank_policy(blueprint, actor_class)
        normalizer = Normalizer(self.history.size) if network.normalize_obs else nn.Identity()
        self.network = normalized(normalizer, actor).requires_grad_(False).eval()

    @property
    def action_repeat(self) -> int | None:
        """The plant's steps for which each action must be held."""
        return self.usage.action_repeat if self.usage else None

    @property
    def dt(self) -> float | None:
        """The time from one call to the next in training, in the plant's unit of time."""
        return self.usage.dt if self.usage else None

    def constant_entries(self) -> dict[str, float]:
        """The observation's entries that never varied in training, and the value of each."""
        if not isinstance(normalizer := self.network.normalizer, Normalizer):
            return {}
        indices = normalizer.never_varied()[: self.observations.size].nonzero().view(-1).tolist()
        return {self.observations.name(i): float(normalizer.mean[i]) for i in indices}

    def __call__(self, observation: Any) -> Any:
        """The action for one observation, as the environment returns it."""
        return self.actions.nested(self._actions([observation], ONE_AT_A_TIME)[0])

    def batch(self, observations: Iterable[Any]) -> Any:
        """An action for each observation. With a history, each row is an episode of its own."""
        actions = self._actions(observations, ONE_A_ROW)
        return list(map(self.actions.nested, actions)) if self.actions.layout else actions

    def reset(self) -> None:
        """Forgets the history. Call it before each episode."""
        self.last: tuple[np.ndarray, np.ndarray] | None = None  # the inputs and the actions

    def _actions(self, observations: Iterable[Any], remedy: str) -> np.ndarray:
        if self.picture and self.picture.is_rendered:  # a frame may come at its full size
            observations = [
                shrunk(np.asarray(frame), self.picture.height) for frame in observations
            ]
        try:
            rows = [self.observations.flatten(observation, remedy) for observation in observations]
        except RunFailed as error:
            raise BadInput(str(error)) from None
        flat = np.array(rows, np.float32).reshape(len(rows), self.observations.size)
        if self.last is None or not self.history.length:
            inputs = self.history.start(flat)
        elif len(self.last[0]) == len(flat):
            inputs = self.history.advance(*self.last, flat)
        else:
            raise BadInput(
                f"The policy remembers {len(self.last[0])} episodes and was given {len(flat)} "
                "observations. Call policy.reset() first."
            )
        actions = self.network(torch.from_numpy(inputs)).numpy()
        self.last = inputs, actions
        scaled = np.array(
            [self.actions.scale(action) for action in actions], self.actions.low.dtype
        )
        return scaled.reshape(len(flat), *self.actions.low.shape)

    def act(self, inputs: np.ndarray) -> np.ndarray:
        """The action in [-1, 1], for a flat observation that has its history already."""
        return self.network(torch.from_numpy(inputs[None])).numpy()[0]

    def spaces(self) -> list[Any]:
        """The layout of its observations and the bounds of its actions, as plain data."""
        return [self.observations.describe(), self.actions.describe()]

    def state_dict(self) -> dict[str, Any]:
        """A snapshot: what a policy file holds."""
        weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        spaces = {"observations": self.observations.describe(), "actions": self.actions.describe()}
        return {
            "step": self.step,
            "settings": self.settings,
            "history": self.history.length,
            "picture": self.picture and self.picture._asdict(),
            "usage": self.usage and self.usage._asdict(),
            **spaces,
            "weights": weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.network.load_state_dict(state["weights"])
