"""The baseline controller, with which a policy is compared.

`baseline=` and `eval.baseline` name one of three things: the user's own function or class, a
controller that the policy file holds besides the policy, or another run's policy.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np

from rltrain.config.checks import validate
from rltrain.config.names import names_code
from rltrain.config.problems import BUILT_IN
from rltrain.config.schema import Settings
from rltrain.config.stored import scoring
from rltrain.envs.base import Environments
from rltrain.envs.open import open_for_scoring
from rltrain.evaluation.paired import Paired, verdict_for
from rltrain.evaluation.rollout import Limit, Player, Score, beyond_bounds, scored_episodes
from rltrain.policy.base import Controller, Readings, Target
from rltrain.policy.policy import Policy
from rltrain.runs import origin, trust
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import load_for_run
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.imports import check_arguments, locate

CONTRACT = (
    "Give a function from observation to action, or a class that takes no arguments and whose "
    "instances are such functions."
)


class Baseline:
    """A run's `eval.baseline`, which is scored once and then stands beside each evaluation."""

    def __init__(
        self, settings: Settings, scored: Environments, policy: Policy, warn: Callable[[str], None]
    ) -> None:
        assert settings.eval.baseline
        self.name = settings.eval.baseline
        self.settings = settings.eval
        self.envs = scored
        self.warn = warn
        self.controller = NamedController(self.name, "eval.baseline", policy)
        self.verdict = verdict_for(settings.env)
        self.conditions = repr((self.name, scoring(asdict(settings))))
        self.returns: dict[int, float] = {}  # The keys are seeds.

    @property
    def mean(self) -> float:
        return fmean(self.returns.values())

    def score(self, interrupted: Callable[[], bool]) -> None:
        """Plays the evaluation's episodes. An interruption leaves the baseline unscored."""
        scores = []
        with self.controller.player(self.envs, self.settings.max_steps) as player:
            for (episode,) in scored_episodes([player], self.settings.seed, self.settings.episodes):
                if interrupted():
                    return
                scores.append(Score.of(episode))
        self.returns = {score.seed: score.total for score in scores}
        warning = beyond_bounds(self.name, scores)
        if warning:
            self.warn(warning)

    def beside(self, policy: dict[int, float]) -> dict[str, Any] | None:
        """Returns the summary's entry for the baseline, given the policy's returns by seed."""
        if not self.returns:
            return None
        seeds = sorted(policy.keys() & self.returns.keys())
        if seeds:
            paired = Paired.of([policy[s] for s in seeds], [self.returns[s] for s in seeds])
            verdict = self.verdict.against(paired, self.name)
        else:
            verdict = f"The baseline {self.name} scores {self.mean:.5g}."
        return {
            "name": self.name,
            "return": self.mean,
            "verdict": verdict + self.verdict.reservation(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.conditions, "returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Returns that were scored under other conditions are dropped, and so are scored again."""
        if state["task"] == self.conditions:
            self.returns = state["returns"]


class NamedController:
    """The controller that a name stands for, before it is given an environment."""

    def __init__(
        self, name: str, key: str, policy: Policy, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """`key` is the setting that gave the name, and `kwargs` are for the user's class."""
        self.found: UserCode | Policy
        if name in BUILT_IN:
            self.found = policy.built_in(name)
        elif names_code(name):
            self.found = UserCode(name, key, kwargs)
        else:
            self.found = _latest_policy(RunFolder.existing(search.located(name)))
        if kwargs and not isinstance(self.found, UserCode):
            raise BadInput(
                f"{key}.{min(kwargs)} is an argument for a class of your own, but {name} is not a "
                "class. Drop the argument."
            )

    def controlling(self, target: Target, count: int) -> Controller:
        """Returns a controller for `count` episodes at once."""
        if isinstance(self.found, UserCode):
            return UserController(self.found, target, count)
        self.found.refuse_other_spaces(target.observations, target.actions)
        return self.found

    @contextmanager
    def player(
        self, envs: Environments, max_steps: int, may_share: bool = True
    ) -> Iterator[Player]:
        """Puts the controller in the policy's environments, or in others like them.

        The user's code acts at every step and on the environment's own observation, so it cannot
        share environments that repeat actions or show pixels.
        """
        settings = envs.settings
        can_share = may_share and not settings.pixels and settings.action_repeat == 1
        repeats = 1
        with ExitStack() as stack:
            if isinstance(self.found, UserCode) and not can_share:
                bare = replace(settings, pixels=None, action_repeat=1)
                envs = open_for_scoring(bare, envs.failures.warn, envs.simulator.spec, envs.size)
                stack.enter_context(envs)
                repeats = settings.action_repeat
            controller = self.controlling(envs.simulator, envs.size)
            yield Player(envs, controller, Limit(envs, max_steps, repeats))


def _latest_policy(folder: RunFolder) -> Policy:
    settings = validate(folder.read_config(), is_stored=True)
    file = folder.saved_policy("latest")
    with origin.visiting(folder):
        trust.check(folder, settings, [], trust.actor_key(file))
        return load_for_run(file, settings)


class UserCode:
    """The function or class that the user has written as a controller, imported and checked."""

    def __init__(self, name: str, key: str, kwargs: Mapping[str, Any] | None = None) -> None:
        """`name` is `module:name`, and `key` is the setting that gave it."""
        self.label = f"{key}={name}"
        self.kwargs = kwargs or {}
        self.imported: Any = locate(name, key)
        self.first: Any = self.imported  # This function controls the first environment.
        if inspect.isclass(self.imported):
            if kwargs:
                check_arguments(self.imported, key, 0, kwargs)
            else:
                self._check_arity(self.imported, 0)
            self.first = self.another()
        elif kwargs:
            raise BadInput(
                f"{key}.{min(kwargs)} is an argument for a class, but {name} is not a class. Drop "
                "the argument."
            )
        self._check_arity(self.first, 1)

    def another(self) -> Any:
        """Returns a function from observation to action that has a state of its own."""
        if inspect.isclass(self.imported):
            return self.imported(**copy.deepcopy(self.kwargs))
        if inspect.isroutine(self.imported) and hasattr(self.imported, "reset"):
            raise BadInput(
                f"{self.label} has one state, but each sub-environment of a vector environment "
                "needs its own. Make it a class."
            )
        return copy.deepcopy(self.imported)

    def _check_arity(self, function: Any, arguments: int) -> None:
        try:
            inspect.signature(function).bind(*[None] * arguments)
        except ValueError:
            pass  # Compiled code may have no signature.
        except TypeError as error:
            raise BadInput(f"{self.label} cannot be called: {error}. {CONTRACT}") from None


class UserController:
    """The user's code as a `Controller`, with a function for each of `count` episodes.

    The code is called through the target's boundary, so it shares the environment's random seeds
    and numerical modes.
    """

    def __init__(self, code: UserCode, target: Target, count: int) -> None:
        self.label = code.label
        self.actions = target.actions
        self.boundary = target.boundary
        self.functions = [code.first] + [code.another() for _ in range(count - 1)]

    def reset(self) -> None:
        for function in self.functions:
            if hasattr(function, "reset"):
                self.boundary.call(function.reset)

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        def results() -> list[Any]:
            return [function(readings.raw(i)) for i, function in enumerate(self.functions)]

        return np.array([self._as_action(result) for result in self.boundary.call(results)])

    def _as_action(self, result: Any) -> np.ndarray:
        low = self.actions.low
        try:
            action = np.array(self.actions.joined(result), np.float64)
        except (LookupError, TypeError, ValueError):
            action = None
        if result is None or action is None or action.squeeze().shape != low.squeeze().shape:
            got = f"shape {action.shape}" if action is not None and action.ndim else repr(result)
            raise BadInput(
                f"{self.label} returned {got}, but an action has shape {low.shape}. Return that "
                "shape."
            )
        if not np.isfinite(action).all():
            raise BadInput(f"{self.label} returned {action}. Make it return finite actions.")
        return action.ravel()
