"""A trained policy: raw observations go in, and actions that the environment accepts come out.

An observation is flattened (observations.py), joined with the past (history.py) and standardised
(normalizer.py). The actor maps it to [-1, 1], which is scaled to the action space (actions.py).
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rltrain.compiler.backends.torch import TORCH
from rltrain.compiler.capture import CaptureFailed, Inference
from rltrain.config.problems import NO_BUILT_IN
from rltrain.config.schema import Env
from rltrain.policy.actions import Actions, refuse_nan
from rltrain.policy.base import Readings
from rltrain.policy.history import Frames, History, Memory, Privileged
from rltrain.policy.normalizer import Normalizer
from rltrain.policy.observations import Observations
from rltrain.policy.pictures import Picture, shrunk
from rltrain.support.errors import BadInput, RunFailed

CALLS_BEFORE_RECORDING = 100  # Recording a network takes about as long as this many calls.
ONE_AT_A_TIME = (
    "Give the policy one observation, as the environment returns it, and not several. For several, "
    "use policy.batch."
)
ONE_A_ROW = "Give policy.batch a sequence of observations, each as the environment returns it."


class Spaces(NamedTuple):
    """What a policy sees and what it does, as an environment or a log shows them."""

    observations: Observations
    actions: Actions
    memory: Memory
    picture: Picture | None = None  # Only an algorithm that sees pictures has this.

    @classmethod
    def of(
        cls,
        observations: Observations,
        actions: Actions,
        settings: Env,
        picture: Picture | None = None,
    ) -> "Spaces":
        """Returns a policy's spaces, which lack the parts that env.critic_only names."""
        if settings.critic_only:
            observations = observations.without(settings.critic_only)
        history = History(settings.history, observations.size, actions.size)
        if picture:
            history = Frames(settings.frames - 1, observations.size, actions.size)
        return cls(observations, actions, history, picture)

    @property
    def history(self) -> History:
        """The memory, for code that only ever meets a plain history."""
        assert isinstance(self.memory, History)
        return self.memory

    def for_training(self, whole: Observations) -> "Spaces":
        """Adds the rest of the environment's `whole` observation, which only the critics see."""
        if whole.size == self.observations.size:
            return self
        shown: Any = whole.places_of(self.observations)
        private = np.setdiff1d(np.arange(whole.size), shown)
        return self._replace(memory=Privileged(self.memory, shown, private))


class Usage(NamedTuple):
    """What must be done around a policy for it to act as it did in training."""

    action_repeat: int  # Each action lasts this many of the environment's steps.
    dt: float | None  # This time passes between two calls, if the environment has a `dt`.
    wrappers: list[str]  # These wrappers changed the observations or the actions in training.

    @classmethod
    def of(cls, settings: Env, dt: float | None, wrappers_matter: bool) -> "Usage":
        names = [w if isinstance(w, str) else w["_target_"] for w in settings.wrappers]
        return cls(settings.action_repeat, dt, names if wrappers_matter else [])


class Policy:
    """A `Controller` that runs on the CPU in fp32, whatever it was trained on."""

    DEPLOYMENT = "rltrain.export.deployment:Deployment"  # This class exports it.

    def __init__(self, spaces: Spaces, network: nn.Module, settings: dict[str, Any]) -> None:
        """`network` maps inputs to actions in [-1, 1]. `settings` are those that shaped it."""
        self.observations = spaces.observations
        self.actions = spaces.actions
        self.memory = spaces.memory
        self.picture = spaces.picture
        self.network = network.requires_grad_(False).eval()
        self.settings = settings
        self.step = 0  # Training had made this many steps.
        self.places: np.ndarray | None = None  # It reads these entries of a larger observation.
        self.usage: Usage | None = None  # An old file that has left its run's folder lacks this.
        self.verdict: dict[str, Any] | None = None  # Only a task's policy has been judged.
        # The keys of these two are the shapes of inputs. Calls count once recording is allowed.
        self.calls: Counter[tuple[int, ...]] | None = None
        self.graphs: dict[tuple[int, ...], Inference] = {}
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
        """The number of the environment's steps for which each action must be applied."""
        return self.usage.action_repeat if self.usage else None

    @property
    def dt(self) -> float | None:
        """The time from one call to the next in training, in the environment's unit of time."""
        return self.usage.dt if self.usage else None

    def built_in(self, name: str) -> "Policy":
        """Returns the simpler controller of that name, which a subclass may hold too."""
        raise BadInput(NO_BUILT_IN)

    def constant_entries(self) -> dict[str, float]:
        """Returns the name and the value of each entry that never varied in training."""
        normalizer = self.network.normalizer
        if not isinstance(normalizer, Normalizer):
            return {}
        indices = normalizer.never_varied()[: self.observations.size].nonzero().view(-1).tolist()
        return {self.observations.name(i): float(normalizer.mean[i]) for i in indices}

    def __call__(self, observation: Any, applied: Any = None) -> Any:
        """Returns the action for one observation, which is given as the environment returns it.

        `applied` is what the environment really got in place of the action before.
        """
        applied = None if applied is None else self._rows(applied, "applied")
        actions = self.act(self._read([observation], ONE_AT_A_TIME), applied)
        return self.actions.shaped(actions[0])

    def _rows(self, action: Any, key: str) -> np.ndarray:
        try:
            return np.array(self.actions.joined(action), float).reshape(1, self.actions.size)
        except (LookupError, TypeError, ValueError):
            raise BadInput(f"{key} is {action!r}. Give {self.actions.size} numbers.") from None

    def batch(self, observations: Iterable[Any]) -> Any:
        """Returns an action for each observation. Each row is an episode with its own history."""
        actions = self.act(self._read(list(observations), ONE_A_ROW))
        if self.actions.layout:
            return [self.actions.shaped(action) for action in actions]
        return self.actions.shaped(actions)

    def reset(self) -> None:
        """Forgets the history. Call it before each episode."""
        self.last: tuple[np.ndarray, np.ndarray] | None = None  # These are inputs and outputs.

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if readings.flat.shape[1] > self.observations.size:
            readings = readings._replace(flat=readings.flat[:, self.places])
        if self.last is None or not self.memory.length:
            inputs = self.memory.start(readings.flat)
        else:
            last_inputs, last_outputs = self.last
            self._refuse_other_rows(len(last_inputs), readings)
            action = last_outputs if applied is None else self.actions.unscale(applied)
            inputs = self.memory.advance(last_inputs, action, readings.flat)
        outputs = self.outputs(inputs)
        refuse_nan(outputs)
        self.last = inputs, outputs
        return self.actions.scale(outputs)

    def _refuse_other_rows(self, remembered: int, readings: Readings) -> None:
        if remembered != len(readings.flat):
            raise BadInput(
                f"The policy remembers {remembered} episodes and was given "
                f"{len(readings.flat)} observations. Call policy.reset() first."
            )

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Returns actions in [-1, 1], for inputs that hold their history already."""
        if self.calls is not None:
            self.calls[inputs.shape] += 1
            if self.calls[inputs.shape] == CALLS_BEFORE_RECORDING:
                with suppress(CaptureFailed):  # The network then goes on as it is.
                    self.graphs[inputs.shape] = Inference(self.network, torch.tensor(inputs), TORCH)
        graph = self.graphs.get(inputs.shape)
        return graph(inputs) if graph else self.network(torch.from_numpy(inputs)).numpy()

    def allow_recording(self) -> None:
        """Lets a built-in actor run as a graph, which gives the same bits but suits one thread."""
        if self.calls is None and not self.settings["network"]["actor"]:
            self.calls = Counter()

    def _read(self, observations: list[Any], remedy: str) -> Readings:
        if self.picture and self.picture.is_rendered:  # A frame may come at its full size.
            size = self.picture.height
            observations = [shrunk(np.asarray(frame), size) for frame in observations]
        try:
            rows = [self.observations.flatten(observation, remedy) for observation in observations]
        except RunFailed as error:
            raise BadInput(str(error)) from None
        flat = np.array(rows, np.float32).reshape(len(rows), self.observations.size)
        return Readings(flat, observations.__getitem__)

    def spaces(self) -> list[Any]:
        """Returns the layout of its observations and the bounds of its actions, as plain data."""
        return [self.observations.describe(), self.actions.describe()]

    def refuse_other_spaces(self, observations: Observations, actions: Actions) -> None:
        """Refuses an environment with other spaces, and notes which of its entries to read."""
        ours = self.observations.describe()
        # An environment may have further parts, such as those for the critics.
        places = observations.places_of(self.observations)
        if places is not None:
            self.places = places
        has_our_parts = places is not None and (np.diff(places) > 0).all()
        # A policy that has learnt from a log knows its observation only as a row of numbers.
        is_plain_row = ours == Observations.flat((observations.size,)).describe()
        if not (has_our_parts or is_plain_row):
            _refuse_unequal(ours, observations.describe())
        if not actions.has_bounds_of(self.actions):
            _refuse_unequal(self.actions.describe(), actions.describe())

    def state_dict(self) -> dict[str, Any]:
        """Returns a snapshot of all that a policy file holds."""
        weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        return {
            "step": self.step,
            "settings": self.settings,
            "history": self.memory.length,
            "loop": None,
            "verdict": self.verdict,
            "picture": self.picture._asdict() if self.picture else None,
            "usage": self.usage._asdict() if self.usage else None,
            "observations": self.observations.describe(),
            "actions": self.actions.describe(),
            "weights": weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.network.load_state_dict(state["weights"])


def _refuse_unequal(trained_for: Any, found: Any) -> None:
    if trained_for != found:
        raise BadInput(
            f"The policy was trained for {trained_for}, but this environment has {found}. "
            "Use overrides that keep the spaces as they were."
        )
