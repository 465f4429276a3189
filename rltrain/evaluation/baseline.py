"""`eval.baseline`: a controller that is scored once, and then stands beside each evaluation.

What `baseline=` names: the user's own law, a task's PID, or another run's policy.

The user's own controller, such as a PID, which a policy is compared with.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from itertools import count, islice
from statistics import fmean
from typing import Any

import numpy as np

from rltrain.config.checks import validate
from rltrain.config.names import names_code
from rltrain.config.schema import Settings
from rltrain.config.stored import scoring
from rltrain.control.task import PID
from rltrain.envs.base import Environments
from rltrain.envs.isolation import Boundary
from rltrain.envs.open import open_for_scoring
from rltrain.evaluation.paired import Paired, verdict_for
from rltrain.evaluation.rollout import Limit, Score, beyond_bounds, rollout
from rltrain.policy.actions import Actions
from rltrain.policy.base import Controller, Readings, Target
from rltrain.policy.policy import Policy
from rltrain.runs import trust
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import load_for_run
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.imports import check_arguments, locate

CONTRACT = (
    "Give a function from observation to action, or a class that takes no arguments and whose "
    "instances are such functions."
)


class Law:
    """The user's function or class, found and checked."""

    def __init__(self, name: str, key: str, kwargs: Mapping[str, Any] | None = None) -> None:
        """`name` is `module:name`, and `key` is the setting that gave it."""
        self.label, self.kwargs = f"{key}={name}", kwargs or {}
        self.found: Any = locate(name, key)
        self.first: Any = self.found
        if inspect.isclass(self.found):
            if kwargs:
                check_arguments(self.found, key, 0, kwargs)
            else:
                self._refuse_unless_takes(self.found, 0)
            self.first = self.another()
        elif kwargs:
            raise BadInput(f"{key}.{min(kwargs)} is an argument for a class, and {name} is none.")
        self._refuse_unless_takes(self.first, 1)

    def _refuse_unless_takes(self, function: Any, count: int) -> None:
        try:
            inspect.signature(function).bind(*[None] * count)
        except ValueError:  # compiled code may have no signature
            pass
        except TypeError as error:
            raise BadInput(f"{self.label} cannot be called: {error}. {CONTRACT}") from None

    def another(self) -> Any:
        """One with a state of its own."""
        if inspect.isclass(self.found):
            return self.found(**copy.deepcopy(self.kwargs))
        if inspect.isroutine(self.found) and hasattr(self.found, "reset"):
            raise BadInput(
                f"{self.label} has one state, and this plant is a batch. Make it a class."
            )
        return copy.deepcopy(self.found)


class OwnController:
    def __init__(self, law: Law, copies: int, actions: Actions, boundary: Boundary) -> None:
        """It runs behind its plant's `boundary`, and so shares that one's modes and seeds."""
        self.label, self.actions, self.boundary = law.label, actions, boundary
        self.functions = [law.first, *(law.another() for _ in range(copies - 1))]

    def reset(self) -> None:
        for function in self.functions:
            if hasattr(function, "reset"):
                self.boundary.call(function.reset)

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        def results() -> list[Any]:
            return [function(readings.raw(i)) for i, function in enumerate(self.functions)]

        return np.array([self._checked(result) for result in self.boundary.call(results)])

    def _checked(self, result: Any) -> np.ndarray:
        like = self.actions.low
        try:
            action = np.array(self.actions.joined(result), np.float64)
        except (LookupError, TypeError, ValueError):
            action = None
        if result is None or action is None or action.squeeze().shape != like.squeeze().shape:
            got = f"shape {action.shape}" if action is not None and action.ndim else repr(result)
            raise BadInput(
                f"{self.label} returned {got}, but an action has shape {like.shape}. Return that."
            )
        if not np.isfinite(action).all():
            raise BadInput(f"{self.label} returned {action}. Make it return finite actions.")
        return action.ravel()


class NamedController:
    def __init__(
        self, name: str, key: str, policy: Policy, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """`key` is the setting that gave the name, and `kwargs` are for the user's class."""
        self.found: Law | Policy
        if name == PID:
            self.found = policy.built_in(name)
        elif not names_code(name):
            self.found = _policy_of(RunFolder.existing(user_path(name)))
        else:
            self.found = Law(name, key, kwargs)
        if kwargs and not self.is_law:
            raise BadInput(f"{key}.{min(kwargs)} is for a class of your own, and {name} is none.")

    @property
    def is_law(self) -> bool:
        return isinstance(self.found, Law)

    def controlling(self, simulator: Target, copies: int) -> Controller:
        if isinstance(self.found, Law):
            return OwnController(self.found, copies, simulator.actions, simulator.boundary)
        self.found.refuse_other_spaces(simulator.observations, simulator.actions)
        return self.found


def _policy_of(folder: RunFolder) -> Policy:
    settings, file = validate(folder.read_config(), is_stored=True), folder.saved_policy("latest")
    trust.check(folder, settings, [], trust.actor_key(file))
    return load_for_run(file, settings)


def for_a_baseline(
    rival: NamedController, plant: Environments, shares: bool = True
) -> AbstractContextManager[Environments]:
    """The same task as a controller meets it: with the plant's own observation, at every step."""
    is_bare = not plant.settings.pixels and plant.settings.action_repeat == 1
    if not rival.is_law or (shares and is_bare):
        return nullcontext(plant)
    bare = replace(plant.settings, pixels=None, action_repeat=1)
    return open_for_scoring(bare, plant.failures.warn, plant.simulator.spec)


class Baseline:
    def __init__(
        self, settings: Settings, scored: Environments, policy: Policy, warn: Callable[[str], None]
    ) -> None:
        assert settings.eval.baseline
        self.name, self.settings, self.scored = settings.eval.baseline, settings.eval, scored
        self.rival, self.warn = NamedController(self.name, "eval.baseline", policy), warn
        self.verdict = verdict_for(settings.env)
        self.task = repr((self.name, scoring(asdict(settings))))
        # A law acts at each of the plant's steps.
        self.repeats = settings.env.action_repeat if self.rival.is_law else 1
        self.returns: dict[int, float] = {}  # by seed

    @property
    def mean(self) -> float:
        return fmean(self.returns.values())

    def score(self, interrupted: Callable[[], bool]) -> None:
        played, settings = [], self.settings
        with for_a_baseline(self.rival, self.scored) as plant:
            seeds = count(settings.seed, plant.size)
            limit = Limit(plant, settings.max_steps, self.repeats)
            controller = self.rival.controlling(plant.simulator, plant.size)
            episodes = filter(None, rollout(plant, controller, seeds, limit))
            for episode in islice(episodes, settings.episodes):
                if interrupted():
                    return
                played.append(Score.of(episode))
        self.returns = {episode.seed: episode.total for episode in played}
        if message := beyond_bounds(self.name, played):
            self.warn(message)

    def beside(self, policy: dict[int, float]) -> dict[str, Any] | None:
        """What the summary says of it, given the policy's last returns by seed."""
        if not self.returns:
            return None
        verdict = f"The baseline {self.name} scores {self.mean:.5g}."
        if seeds := sorted(policy.keys() & self.returns.keys()):
            paired = Paired.of([policy[s] for s in seeds], [self.returns[s] for s in seeds])
            verdict = self.verdict.against(paired, self.name)
        return {
            "name": self.name,
            "return": self.mean,
            "verdict": verdict + self.verdict.reservation(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.task, "returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["task"] == self.task:  # otherwise it is scored again
            self.returns = state["returns"]
