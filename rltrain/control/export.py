"""Exports a task's controller: its base, the network's correction and its guard, if it passes.

ONNX gets `Service.step` of service.py as it is. C gets a translation, in loop.c.jinja.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from rltrain.agents.xqc import with_norms_folded
from rltrain.config.schema import Settings
from rltrain.control import verdict
from rltrain.control.controller import STEEP
from rltrain.control.cost import NO_PERIOD
from rltrain.control.lqg import SLOWING
from rltrain.control.scorer import Scorer
from rltrain.control.service import ACTION, FADE, MOST_BAD, STATUS, TaskPolicy
from rltrain.control.simulation import ClosedLoop
from rltrain.control.statement import loop_gains, statement
from rltrain.control.task import LQG
from rltrain.envs import isolation
from rltrain.export.c_network import Network, literal
from rltrain.export.deployment import WORD, Costs, Deployment, Exported, as_float32
from rltrain.policy.base import Readings
from rltrain.support.arrays import converted
from rltrain.support.errors import FailsTask

NOT_JUDGED = (
    "This controller WAS NOT JUDGED, since its run is from an earlier rltrain and its plant cannot "
    "be opened."
)
NOT_STANDARD = (
    "Kp is in the plant's units, in the ideal form. This PID integrates no more error than band, "
    "so a standard PID block with the same gains may overshoot more."
)
# The check's episodes are short, since a controller that no plant answers may amplify rounding.
CHECKED_STEPS = 24
# The check's readings wander, and its setpoints step, by these shares of their ranges. Both are
# small, since an actuator at its limit would hide a difference.
WANDER = 0.002
SETPOINT_STEP = 0.02


class TaskDeployment(Deployment):
    """The export of a `TaskPolicy`, or of one of its bases alone."""

    C_TEMPLATES = "control/loop"
    policy: TaskPolicy

    def __init__(self, policy: TaskPolicy) -> None:
        super().__init__(policy.simplified())

    def judge(self, settings: Settings, allow_failing: bool, trust: Callable[[], None]) -> None:
        policy = self.policy
        name = policy.law.base_name if policy.is_base else verdict.POLICY
        self.env = settings.env
        try:
            faults = policy.verdict["faults"][name] if policy.verdict else self._faults(trust)
        except Exception:  # Whatever keeps an earlier run's plant shut, the run must still export.
            self.standing = NOT_JUDGED
            return
        self.standing = f"The {verdict.TITLES[name]} passes its task."
        if faults:
            failure = verdict.failure(name, faults)
            if not allow_failing:
                raise FailsTask(
                    f"{failure} Nothing was exported. rltrain eval says which controller passes, "
                    "or what to try. To export this one anyway, add allow_failing=true."
                )
            self.standing = f"WARNING: {failure} It was written with allow_failing=true."

    def _faults(self, trust: Callable[[], None]) -> list[str]:
        trust()
        with isolation.standard(threads=1), ClosedLoop(self.env, training=False) as loop:
            return [fault.text for fault in Scorer(loop).score(lambda _: self.policy).faults]

    def notes(self, most_entries: int | None = None) -> list[str]:
        law = self.policy.law
        notes = [self.standing, self.timing_note()]
        notes.append(f"The observation is {', '.join(law.observation_names)}.")
        for j, name in enumerate(law.input_names if law.base_name != LQG else ()):
            gains = loop_gains(self.policy, j)[1]
            main = ", ".join(f"{key} = {gains[key]:.4g}" for key in ("Kp", "Ti", "Td", "b", "band"))
            notes.append(f"The PID of {name} has {main}.")
        return [*notes, *([] if law.base_name == LQG else [NOT_STANDARD])]

    def statement(self) -> list[str]:
        return [self.standing, *statement(self.policy, self.env)]

    def onnx_module(self) -> nn.Module:
        return _InService(self.policy)

    @property
    def state_size(self) -> int:
        return self.policy.service.size

    def state_notes(self) -> list[str]:
        return [f"column {STATUS} is the status, and the action starts at column {ACTION}"]

    def c_network(self) -> Network:
        if self.policy.is_base:
            return Network(nn.Identity(), self.policy.law.size)
        return super().c_network()

    def c_constants(self, network: Network) -> dict[str, list[float]]:
        law = self.policy.law
        guard = law.guard
        arrays = {
            "entry_centre": law.centre,
            "entry_width": law.width,
            "entry_period": law.period,
            "entry_lowest": guard.lowest,
            "entry_highest": guard.highest,
            "entry_jump": guard.jump,
            "entry_code": guard.code,
            "trained_low": guard.trained_low,
            "trained_high": guard.trained_high,
            "steepest": law.steepest,
            "lead": None if law.steepest is None else law.base.lead,
            "action_first": law.first,
            "rate": law.rate,
            "authority": None if self.policy.is_base else law.authority,
        }
        if law.base is law.lqg:
            arrays |= {f"lqg_{key}": x for key, x in law.lqg._asdict().items() if key != "lead"}
        else:
            arrays |= {
                key: getattr(law.pid, key) for key in ("smoothing", "band", "rest", "tracking")
            }
        used = {name: x.ravel().tolist() for name, x in arrays.items() if x is not None}
        return super().c_constants(network) | used

    def c_costs(self, network: Network) -> Costs:
        """Counts the state's struct in loop.h.jinja, and what `advance` uses in loop.c.jinja."""
        law = self.policy.law
        sensors, loops, _, _, filtered, changes, commands, ramp, inputs = law.part_sizes
        counters = 3  # The struct begins with `rejected`, `bad_readings` and `phase`.
        state = counters + 2 * inputs + sensors + loops + filtered + ramp
        signals = 2 * sensors + 3 * loops + 3 * inputs + filtered
        working = sum(network.arrays.values())
        if not self.policy.is_base:
            state += changes + commands
            working += law.size
        if law.base is law.lqg:
            products = sum(x.size for x in law.lqg if x.ndim == 2)
        else:
            pid = law.pid
            # The guard counts twice, since it gives both a lower and an upper limit.
            gains = (pid.estimate, pid.kp, pid.ki, pid.kw, pid.ks, pid.kd, pid.guard, pid.guard)
            products = int(sum(map(np.count_nonzero, gains)))
        return Costs(
            constants=WORD * sum(map(len, self.c_constants(network).values())),
            state=WORD * state,
            stack=WORD * (state + signals + working),  # `advance` works on a copy of the state.
            multiplications=products + signals + network.multiplications,
        )

    def c_values(self) -> dict[str, Any]:
        law = self.policy.law
        periods = [] if law.period is None else law.readings_of(law.period)
        # Each reading that has a period comes with the index of its setpoint, or None.
        periodic = [
            (i, next(iter(np.flatnonzero(law.pairs[i])), None))
            for i, period in enumerate(periods)
            if period < NO_PERIOD / 2
        ]
        constants = {
            "steep": STEEP,
            "most_bad": MOST_BAD,
            "fade": FADE,
            "slowing": SLOWING,
        }
        return constants | {"law": law, "terms": _terms, "periodic": periodic}

    def errors(self, exported: Exported, episodes: int) -> list[np.ndarray]:
        policy = self.policy
        observations = self.made_up_observations(episodes)
        errors = []
        policy.reset()
        for obs, theirs in zip(observations, exported(observations), strict=True):
            ours = policy.act(Readings(obs, obs.__getitem__))
            errors.append(np.abs(theirs - ours) / policy.actions.radius / 2)
        policy.reset()
        return errors

    def made_up_observations(self, episodes: int) -> np.ndarray:
        """Returns readings that wander about the setpoints, and a sensor that fails twice."""
        law = self.policy.law
        moves = np.random.default_rng(0).normal(0, WANDER, (CHECKED_STEPS, episodes, law.obs_size))
        shares = np.cumsum(moves, axis=0)
        shares[CHECKED_STEPS // 2 :, :, slice(*law.setpoint_entries)] += SETPOINT_STEP
        observations = (law.centre + law.width * shares).astype(np.float32)
        observations[5, :, 0] = np.nan  # The controller holds its action for this one sample.
        observations[10:15, :, 0] = np.inf  # Here it goes to its safe value.
        return observations


class _InService(nn.Module):
    """Maps an observation and the state of `Service` to the action and the next state."""

    def __init__(self, policy: TaskPolicy) -> None:
        super().__init__()
        self.network = None if policy.is_base else with_norms_folded(policy.network)
        self.service = converted(policy.service, as_float32)

    def forward(self, observation: Tensor, state: Tensor) -> Any:
        network = self.network or (lambda _: self.service.law.authority)
        next_state = self.service.step(state, observation, network)
        return self.service.action(next_state), next_state


def _terms(gains: Iterable[float], array: str = "") -> str:
    """Returns C that adds each gain, times its entry of the array. Gains of zero are left out."""
    text = ""
    for i, gain in enumerate(gains):
        if gain:
            sign = "-" if gain < 0 else "+"
            factor = f" * {array}[{i}]" if array else ""
            text += f" {sign} {literal(abs(gain))}{factor}"
    return text
