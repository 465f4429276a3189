"""Describes a policy for export: its notes, its ONNX module, its C, and the check of the result.

onnx.py and c.py write any `Deployment`. A kind of policy that is deployed in another way names a
subclass in its `DEPLOYMENT`.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.xqc import with_norms_folded
from rltrain.config.schema import Settings
from rltrain.export.c_network import Network
from rltrain.policy.history import Frames, History
from rltrain.policy.normalizer import IGNORED_STD, Normalizer
from rltrain.policy.policy import Policy
from rltrain.support.errors import BadInput, RunFailed

# An export may differ from the policy by this share of the action range. Rounding in float32 stays
# well below it.
TOLERANCE = 1e-3
# An episode of the check has so many steps, or fewer if its inputs would hold too many numbers.
MOST_STEPS = 100
FEWEST_STEPS = 5
MOST_NUMBERS = 500_000
ROUNDING = 3e-7  # A few float32 operations change a number by about this share.
WORD = 4  # A float or an int takes so many bytes.

# An exported policy maps observations, as [step, episode, entry], to actions in the same layout.
Exported = Callable[[np.ndarray], np.ndarray]


class Costs(NamedTuple):
    """What the C code needs: bytes of three kinds, and the multiplications of one call."""

    constants: int
    state: int
    stack: int
    multiplications: int


class Deployment:
    """The export of a policy that is a network, with or without a history."""

    C_TEMPLATES = "export/policy"  # The suffixes .c.jinja and .h.jinja complete the paths.

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @property
    def _history(self) -> History:
        return cast(History, self.policy.memory)

    def judge(self, settings: Settings, allow_failing: bool, trust: Callable[[], None]) -> None:
        """Refuses a policy that fails its task. `trust` must be called before any plant is run."""
        if allow_failing:
            raise BadInput(
                "allow_failing applies only to a control task, which can pass or fail. Drop it."
            )

    def statement(self) -> list[str]:
        """Returns the lines that state a control law in full."""
        return []

    def notes(self, most_entries: int | None = None) -> list[str]:
        """Returns what whoever deploys the policy must know, for the terminal and the C header.

        At most `most_entries` of the observation's constant entries are named.
        """
        policy = self.policy
        assert policy.usage is not None
        repeat = policy.usage.action_repeat
        steps = "step" if repeat == 1 else "steps"
        notes = [
            self.timing_note(),
            f"action_repeat = {repeat}: apply each action for {repeat} {steps} of the environment.",
        ]
        parts = policy.actions.part_names()
        if parts:
            notes.append(f"The action is flat, in this order: {', '.join(parts)}.")
        wrappers = ", ".join(policy.usage.wrappers)
        if wrappers:
            notes.append(f"These wrappers are not included, so apply them yourself: {wrappers}.")
        entries = list(policy.constant_entries().items())
        if entries:
            named = entries[:most_entries]
            notes.append(
                "These observations never varied in training, so the policy knows no other value:"
            )
            notes += [f"  {name} = {value:.7g}" for name, value in named]
            if len(named) < len(entries):
                notes.append(f"  and {len(entries) - len(named):,} more, which the export lists")
        return notes

    def timing_note(self) -> str:
        dt = self.policy.dt
        if dt is None:
            return "dt is not known: call the policy at the rate at which it was trained."
        return f"dt = {dt:.7g}: call the policy at this interval, in the time unit of training."

    def onnx_module(self) -> nn.Module:
        """Returns the module to export. It takes a state too, unless `state_size` is 0."""
        return _WithHistory(self.policy) if self._history.length else _Stateless(self.policy)

    @property
    def state_size(self) -> int:
        """The number of columns of the ONNX model's state."""
        history = self._history
        return 1 + history.size + history.action_size if history.length else 0

    def state_notes(self) -> list[str]:
        """Returns a line on any columns of that state that a caller may want to read."""
        return []

    def c_network(self) -> Network:
        return Network(with_norms_folded(self.policy.network), self.policy.memory.size)

    def c_constants(self, network: Network) -> dict[str, list[float]]:
        """Returns the constant arrays of the C source, by name."""
        actions = self.policy.actions
        low, high = actions.float32_bounds()
        return network.constants | {
            "action_centre": actions.centre.tolist(),
            "action_radius": actions.radius.tolist(),
            "action_low": low.tolist(),
            "action_high": high.tolist(),
        }

    def c_costs(self, network: Network) -> Costs:
        history = self._history
        remembered = history.size if history.length else 0
        counters = 2  # The state's struct begins with `rejected` and `has_begun`.
        return Costs(
            constants=WORD * sum(map(len, self.c_constants(network).values())),
            state=WORD * (counters + history.action_size + remembered),
            stack=WORD * (history.size + sum(network.arrays.values())),
            multiplications=network.multiplications + history.action_size,
        )

    def c_values(self) -> dict[str, Any]:
        """Returns what the templates need besides the values that c.py gives to all."""
        return {"history": self._history}

    def verify(self, exported: Exported, episodes: int, what: str) -> float:
        """Returns how far the export is from the policy, and raises if that is too far."""
        errors = np.nan_to_num(self.errors(exported, episodes), nan=np.inf)
        difference = float(errors.max(initial=0))
        if difference > TOLERANCE:
            raise RunFailed(
                f"The {what} differs from the policy by {difference:.2g} of the action range, so "
                "it was not written. If the actor is your own, remove randomness and branches on "
                "data."
            )
        return difference

    def errors(self, exported: Exported, episodes: int) -> list[np.ndarray]:
        """Returns each step's differences from the policy, as shares of the action range."""
        actions = self.policy.actions
        observations = self.made_up_observations(episodes)
        following = np.roll(observations, -1, axis=0)
        # The export's actions come in float32 and in the environment's units, so the scaled
        # actions that it remembers are known only to within this blur.
        magnitude = np.abs(actions.centre) + actions.radius + 1e-30
        with np.errstate(divide="ignore"):
            blur = (ROUNDING * magnitude / actions.radius).astype(np.float32)
        errors = []
        inputs = self._history.start(observations[0])
        for theirs, obs in zip(actions.unscale(exported(observations)), following, strict=True):
            ours = self.policy.outputs(inputs)
            errors.append(np.abs(theirs - ours)[:, actions.radius > 0] / 2)
            # The history takes the export's action, so that rounding is not fed back and amplified.
            inputs = self._history.advance(inputs, np.clip(ours, theirs - blur, theirs + blur), obs)
        return errors

    def made_up_observations(self, episodes: int) -> np.ndarray:
        """Returns observations that lie, and with a history also move, as those of training did.

        They are made up because an export must not move an environment that may be real hardware.
        """
        policy = self.policy
        size = policy.observations.size
        steps = min(MOST_STEPS, max(MOST_NUMBERS // self._history.size, FEWEST_STEPS))
        noise = np.random.default_rng(0).standard_normal((steps, episodes, size), np.float32)
        picture = policy.picture
        if picture:
            pixels = noise[..., picture.start : picture.stop]
            levels = (pixels / 4 + 0.5).clip(0, 1)
            pixels[:] = picture.low + (picture.high - picture.low) * levels
        normalizer = policy.network.normalizer
        if not isinstance(normalizer, Normalizer):
            return noise
        mean = normalizer.mean.numpy()
        std = normalizer.std.numpy()
        std = np.where(std < IGNORED_STD / 2, std, np.float32(0))  # A constant keeps its value.
        if not self._history.length:
            return mean + std * noise
        walk = np.cumsum(noise * std[size : 2 * size], axis=0)
        return mean[:size] + std[:size] * noise[0] + walk


def deployment_of(policy: Policy) -> Deployment:
    return resolve_name(policy.DEPLOYMENT)(policy)


def as_float32(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class _Stateless(nn.Module):
    """Maps raw observations to actions in the environment's units."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        actions = policy.actions
        self.network = with_norms_folded(policy.network)
        self.shape = actions.low.shape
        self.history = cast(History, policy.memory)
        self.centre = as_float32(actions.centre)
        self.radius = as_float32(actions.radius)
        self.low, self.high = map(as_float32, actions.float32_bounds())

    def forward(self, observation: Tensor) -> Any:
        obs = observation.flatten(1)
        # A bad row gets NaN: no earlier action can be held, and any other would hide the fault.
        is_finite = _is_finite(obs).reshape(-1, *[1] * len(self.shape))
        return torch.where(is_finite, self.in_units(self.network(obs)), torch.nan)

    def in_units(self, action: Tensor) -> Tensor:
        scaled = self.centre + self.radius * action
        return scaled.maximum(self.low).minimum(self.high).reshape(-1, *self.shape)


class _WithHistory(_Stateless):
    """Also carries a state: a flag that the episode has begun, the last input and the last action.

    As in C, a row that is not finite gets the last action, and its state stays as it was.
    """

    def forward(self, observation: Tensor, state: Tensor) -> Any:  # type: ignore[override]
        history = self.history
        obs = observation.flatten(1)
        has_begun, before, last_action = state.split([1, history.size, history.action_size], dim=1)
        if isinstance(history, Frames):
            first = obs.repeat(1, 1 + history.length)
        else:
            first = nn.functional.pad(obs, (0, history.size - history.obs_size))
        is_running = has_begun > 0
        later = torch.cat(history.parts(before, last_action, obs), dim=1)
        inputs = torch.where(is_running, later, first)
        action = self.network(inputs)
        advanced = torch.cat([torch.ones_like(has_begun), inputs, action], dim=1)
        next_state = torch.where(_is_finite(advanced), advanced, state)
        return self.in_units(next_state[:, -history.action_size :]), next_state


def _is_finite(rows: Tensor) -> Tensor:
    """Returns a column of flags. More runtimes have a comparison than have IsNaN and IsInf."""
    return (rows.abs() <= torch.finfo(torch.float32).max).all(dim=1, keepdim=True)
