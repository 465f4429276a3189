"""A trained policy: raw observations in, actions that the environment accepts out.

What a policy sees and what it does, be it known from an environment or from a log.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rltrain.config.problems import NO_BUILT_IN
from rltrain.config.schema import Env
from rltrain.policy.actions import Actions, refuse_nan
from rltrain.policy.base import Readings
from rltrain.policy.history import Frames, History, Memory, Privileged
from rltrain.policy.normalizer import Normalizer
from rltrain.policy.observations import Observations
from rltrain.policy.pictures import Picture, shrunk
from rltrain.support.errors import BadInput, RunFailed


class Spaces(NamedTuple):
    observations: Observations
    actions: Actions
    memory: Memory
    picture: Picture | None = None  # for an algorithm that sees one

    @classmethod
    def of(
        cls,
        observations: Observations,
        actions: Actions,
        settings: Env,
        picture: Picture | None = None,
    ) -> "Spaces":
        """The policy's, which lack what env.critic_only names."""
        if settings.critic_only:
            observations = observations.without(settings.critic_only)
        sizes = observations.size, actions.size
        history = (
            Frames(settings.frames - 1, *sizes) if picture else History(settings.history, *sizes)
        )
        return cls(observations, actions, history, picture)

    @property
    def history(self) -> History:
        """The memory, for code that only ever meets a plain history."""
        assert isinstance(self.memory, History)
        return self.memory

    def for_training(self, whole: Observations) -> "Spaces":
        """With the rest of the plant's `whole` observation, which only the critics see."""
        if whole.size == self.observations.size:
            return self
        shown: Any = whole.places_of(self.observations)
        private = np.setdiff1d(np.arange(whole.size), shown)
        return self._replace(memory=Privileged(self.memory, shown, private))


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
    """A `Controller` that runs on the CPU in fp32, whatever it was trained on."""

    DEPLOYMENT = "rltrain.export.deployment:Deployment"  # This class exports it.

    def __init__(self, spaces: Spaces, network: nn.Module, settings: dict[str, Any]) -> None:
        """`network` maps inputs to actions in [-1, 1]. `settings` are those that shaped it."""
        self.observations, self.actions, self.memory, self.picture = spaces
        self.network, self.settings = network.requires_grad_(False).eval(), settings
        self.step = 0
        self.places: np.ndarray | None = None  # of its entries, in a plant that shows more
        self.usage: Usage | None = None  # unknown for an old file that has left its run's folder
        self.reset()

    @staticmethod
    def load_memory(state: dict[str, Any]) -> Memory:
        """Returns the memory that a policy file describes."""
        kind = Frames if state["picture"] else History
        observations = Observations.from_description(state["observations"])
        actions = Actions.from_description(state["actions"])
        return kind(state["history"], observations.size, actions.size)

    @property
    def history(self) -> History:
        """The memory, for code that only ever meets a plain history."""
        assert isinstance(self.memory, History)
        return self.memory

    @property
    def action_repeat(self) -> int | None:
        """The plant's steps for which each action must be held."""
        return self.usage.action_repeat if self.usage else None

    @property
    def dt(self) -> float | None:
        """The time from one call to the next in training, in the plant's unit of time."""
        return self.usage.dt if self.usage else None

    def built_in(self, name: str) -> "Policy":
        """Returns the simpler controller of that name, which a subclass may hold too."""
        raise BadInput(NO_BUILT_IN)

    def constant_entries(self) -> dict[str, float]:
        """The observation's entries that never varied in training, and the value of each."""
        if not isinstance(normalizer := self.network.normalizer, Normalizer):
            return {}
        indices = normalizer.never_varied()[: self.observations.size].nonzero().view(-1).tolist()
        return {self.observations.name(i): float(normalizer.mean[i]) for i in indices}

    def __call__(self, observation: Any, applied: Any = None) -> Any:
        """The action for one observation, as the environment returns it.

        `applied` is what the plant really got in place of the action before.
        """
        applied = None if applied is None else self._rows(applied, "applied")
        return self.actions.shaped(self.act(self._read([observation], ONE_AT_A_TIME), applied)[0])

    def _rows(self, action: Any, key: str) -> np.ndarray:
        try:
            return np.array(self.actions.joined(action), float).reshape(1, self.actions.size)
        except (LookupError, TypeError, ValueError):
            raise BadInput(f"{key} is {action!r}. Give {self.actions.size} numbers.") from None

    def batch(self, observations: Iterable[Any]) -> Any:
        """An action for each observation. With a history, each row is an episode of its own."""
        actions = self.act(self._read(list(observations), ONE_A_ROW))
        if self.actions.layout:
            return [self.actions.shaped(action) for action in actions]
        return self.actions.shaped(actions)

    def reset(self) -> None:
        """Forgets the history. Call it before each episode."""
        self.last: tuple[np.ndarray, np.ndarray] | None = None  # the inputs and the outputs

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if readings.flat.shape[1] > self.observations.size:
            readings = readings._replace(flat=readings.flat[:, self.places])
        if self.last is None or not self.memory.length:
            inputs = self.memory.start(readings.flat)
        else:
            self._refuse_other_rows(len(self.last[0]), readings)
            action = self.last[1] if applied is None else self.actions.unscale(applied)
            inputs = self.memory.advance(self.last[0], action, readings.flat)
        refuse_nan(outputs := self.outputs(inputs))
        self.last = inputs, outputs
        return self.actions.scale(outputs)

    def _refuse_other_rows(self, remembered: int, readings: Readings) -> None:
        if remembered != len(readings.flat):
            raise BadInput(
                f"The policy remembers {remembered} episodes and was given "
                f"{len(readings.flat)} observations. Call policy.reset() first."
            )

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Actions in [-1, 1], for rows that have their history already."""
        return self.network(torch.from_numpy(inputs)).numpy()

    def _read(self, observations: list[Any], remedy: str) -> Readings:
        if self.picture and self.picture.is_rendered:  # a frame may come at its full size
            observations = [
                shrunk(np.asarray(frame), self.picture.height) for frame in observations
            ]
        try:
            rows = [self.observations.flatten(observation, remedy) for observation in observations]
        except RunFailed as error:
            raise BadInput(str(error)) from None
        flat = np.array(rows, np.float32).reshape(len(rows), self.observations.size)
        return Readings(flat, observations.__getitem__)

    def spaces(self) -> list[Any]:
        """The layout of its observations and the bounds of its actions, as plain data."""
        return [self.observations.describe(), self.actions.describe()]

    def refuse_other_spaces(self, observations: Observations, actions: Actions) -> None:
        """A policy that has learnt from a log knows its observations only as a row of numbers.

        A plant may have further parts, as those for the critics, which the policy then skips.
        """
        ours, theirs = self.spaces()[:2], [observations.describe(), actions.describe()]
        if ours[0] == Observations.flat((observations.size,)).describe():
            theirs[0] = ours[0]
        if (places := observations.places_of(self.observations)) is not None:
            is_in_order = (np.diff(places) > 0).all()
            self.places, theirs[0] = places, ours[0] if is_in_order else theirs[0]
        if actions.has_bounds_of(self.actions):
            theirs[1] = ours[1]
        for mine, other in zip(ours, theirs, strict=True):
            if mine != other:
                raise BadInput(
                    f"The policy was trained for {mine}, but this environment has {other}. "
                    "Use overrides that keep the spaces as they were."
                )

    def state_dict(self) -> dict[str, Any]:
        """A snapshot: what a policy file holds."""
        weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        spaces = {"observations": self.observations.describe(), "actions": self.actions.describe()}
        return {
            "step": self.step,
            "settings": self.settings,
            "history": self.memory.length,
            "loop": None,
            "picture": self.picture and self.picture._asdict(),
            "usage": self.usage and self.usage._asdict(),
            **spaces,
            "weights": weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.network.load_state_dict(state["weights"])
