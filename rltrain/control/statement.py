"""States a controller's whole law as text, for the review's page and for an export.

A PID is given in the plant's units and in the terms of a DCS block. An LQG is given as its matrices
on scaled signals. The checksum covers this text and the network's weights.
"""

import hashlib
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from rltrain.config.schema import TASK_KEYS, TASK_SECTIONS, Env
from rltrain.control import lqg
from rltrain.control.controller import NO_BOUND
from rltrain.control.cost import NO_PERIOD
from rltrain.control.service import TaskPolicy
from rltrain.control.task import LQG

PID_LAW = """\
Each input u is a PID on the error e = r - y of one loop. A prime marks the sample before.
  u = I + Kp (e - Td dy) + any further terms below, kept within its bounds and its rate
  I = I' + (Kp dt / Ti) * band * tanh(e' / band) - Kp (1 - b) (r - r')
  dy = dy' + dt / (Tf + dt) ((y - y') / dt - dy'), which is a reading's filtered slope
b is the setpoint weight, and band limits the error that is integrated. After a reset, dy = 0 and
I = I0 - Kp (1 - b) e. The integral I stops where u is limited (anti-windup). If the plant received
the input a instead of u, then I moves by (dt / Tt) (a - u), where Tt is the tracking time."""
LQG_LAW = """\
The base controller is an LQG on row vectors of scaled signals: y holds the readings, r the
setpoints and u the inputs. x estimates the plant's state and its loads, and a prime marks the
sample before. The first three lines are the Kalman filter. w is u' - K (x - xs), multiplied out,
and the slow integral i removes any offset that is left. The other names are the matrices below."""
NETWORK = (
    "A network adds a correction to each input before its limiter. Its weights are in the C file, "
    "and the correction is at most"
)


def statement(policy: TaskPolicy, env: Env) -> list[str]:
    """Returns the lines of the law, its checksum, and the settings of the task."""
    policy = policy.simplified()
    lines = [*(_lqg(policy) if policy.law.base_name == LQG else _pid(policy)), *_around(policy)]
    digest = hashlib.sha256("\n".join(lines).encode())
    for weights in () if policy.is_base else policy.network.state_dict().values():
        digest.update(weights.numpy().tobytes())
    lines += [f"The law's checksum is {digest.hexdigest()[:16]}.", "The task's settings are:"]
    values = {key: getattr(env, key) for key in TASK_KEYS}
    for section in TASK_SECTIONS:
        values |= {f"{section}.{name}": given for name, given in getattr(env, section).items()}
    return lines + [f"  {key}: {value}" for key, value in values.items() if value is not None]


def loop_gains(policy: TaskPolicy, j: int) -> tuple[int, dict[str, float]]:
    """Returns the loop that input j serves, and the PID's gains there in the plant's units."""
    law = policy.law
    pid = law.pid
    dt = policy.dt or 1.0
    radius = policy.actions.radius[j]
    k = int(abs(pid.kp[:, j]).argmax())
    i = int(abs(pid.estimate[:, k]).argmax())  # The loop's error rests mostly on this reading.
    kp = pid.kp[k, j] or np.nan
    width = _loops(policy)[k][2]
    return k, {
        "Kp": pid.kp[k, j] * radius / width,
        "Ti": dt * kp / pid.ki[k, j],
        "Td": dt * pid.kd[i, j] / kp / pid.estimate[i, k],
        "b": 1 - pid.kw[k, j] / kp,
        "band": pid.band[k] * width,
        "I0": policy.actions.centre[j] + radius * pid.rest[j],
        "Tt": dt / pid.tracking[j],
    }


def _pid(policy: TaskPolicy) -> Iterator[str]:
    law = policy.law
    pid = law.pid
    dt = policy.dt or 1.0
    names = [law.observation_names[entry] for entry in law.reading_entries]
    centres = law.readings_of(law.centre).astype(float)
    widths = law.readings_of(law.width)
    distances = [f"({name} - {centre:.7g})" for name, centre in zip(names, centres, strict=True)]
    yield from PID_LAW.splitlines()
    for name, smoothing in zip(names, pid.smoothing, strict=True):
        yield f"The slope d({name}) has Tf = {dt * (1 / smoothing - 1):.7g}."
    for j, name in enumerate(law.input_names):
        k, gains = loop_gains(policy, j)
        setpoint, centre, width = _loops(policy)[k]
        radius = policy.actions.radius[j]
        factors = pid.estimate[:, k] * width / widths
        constant = centre + width * pid.estimate_offset[k] - factors @ centres
        if law.pairs.shape[1]:
            y = _sum(factors, names) + (f" {constant:+.7g}" if abs(constant) > 1e-6 * width else "")
        else:  # A zone's loop has a fixed aim.
            y = _sum(factors, names)
            setpoint = f"{-constant + centre:.7g}"
        yield f"{name} has r = {setpoint} and y = {y}, with"
        yield "  " + ", ".join(f"{key} = {value:.7g}" for key, value in gains.items())
        own = pid.estimate[:, k] * pid.kp[k, j] * np.nan_to_num(gains["Td"]) / dt
        slopes = np.where(np.isclose(pid.kd[:, j], own, rtol=1e-5, atol=0), 0, own - pid.kd[:, j])
        terms = np.append(-pid.ks[:, j] / widths, slopes * dt / widths) * radius
        if terms.any():
            yield f"  further terms: {_sum(terms, distances + [f'd({n})' for n in names])}"
        if pid.guard[:, j].any():
            guarded = _sum(pid.guard[:, j] * radius / widths, distances)
            low = radius * pid.guard_low[j]
            high = radius * pid.guard_high[j]
            yield f"  near a limit, I's change plus {guarded} stays from {low:.7g} to {high:.7g}"


def _lqg(policy: TaskPolicy) -> Iterator[str]:
    law = policy.law
    assert law.lqg and lqg.__doc__
    yield from LQG_LAW.splitlines()
    yield from (line[2:] for line in lqg.__doc__.splitlines() if line.startswith("    "))
    yield "After a reset, x = (y - y0) first, where first is one of the matrices below."
    yield "After a takeover, x = (y - y0) steady + (u' - u0) steady_drive."
    yield "If the plant received the input a instead of u, then u' = a. The signals are scaled as"
    scales = zip(law.observation_names, law.centre, law.width, strict=True)
    actions = zip(law.input_names, policy.actions.centre, policy.actions.radius, strict=True)
    for name, centre, width in (*scales, *actions):
        yield f"  ({name} - {centre:.7g}) / {width:.7g}"
    for name, matrix in law.lqg._asdict().items():
        if name != "lead":
            rows = ["  ".join(f"{x:.7g}" for x in row) for row in np.atleast_2d(matrix)]
            text = f"{name} = [{'; '.join(rows)}]"
            yield from textwrap.wrap(text, 96, subsequent_indent="    ", break_on_hyphens=False)


def _around(policy: TaskPolicy) -> Iterator[str]:
    """States what lies before and after the base controller."""
    law = policy.law
    dt = policy.dt or 1.0
    start = law.setpoint_entries[0]
    yield f"dt = {dt:.7g}."
    for k, share in enumerate([] if law.steepest is None else law.steepest):
        if share:
            steepest = share * law.width[start + k] / dt
            yield (
                f"While {law.observation_names[start + k]} ramps, r is ahead of it by "
                f"{law.base.lead[k] * dt:.7g} times its slope, which counts up to {steepest:.7g}."
            )
    for entry, share in enumerate([] if law.period is None else law.period):
        if share < NO_PERIOD / 2:
            name = law.observation_names[entry]
            period = share * law.width[entry]
            yield f"{name} has a period of {period:.7g}, so its error takes the short way round."
    for j, name in enumerate(law.input_names):
        centre = policy.actions.centre[j]
        radius = policy.actions.radius[j]
        facts = [f"{name} lies from {centre - radius:.7g} to {centre + radius:.7g}"]
        facts.append(f"starts at {centre + radius * law.first[j]:.6g}")
        if law.rate[j] < 2:
            facts.append(f"changes by at most {radius * law.rate[j]:.6g} per sample")
        if not np.isnan(law.safe[j]):
            facts.append(f"has the safe value {centre + radius * law.safe[j]:.6g}")
        yield f"{', '.join(facts)}."
    if not policy.is_base:
        sizes = zip(law.authority * policy.actions.radius, law.input_names, strict=True)
        yield f"{NETWORK} {', '.join(f'{size:.4g} for {name}' for size, name in sizes)}."
        if law.gate:
            yield (
                f"The correction is multiplied by q / (1 + q), where q = sum (e / {law.gate:g})^2 "
                "over the scaled errors e."
            )
    guard = law.guard
    for entry, name in enumerate(law.observation_names):
        valid = _span(guard.lowest[entry], guard.highest[entry])
        code = f" except {guard.code[entry]:g}" if guard.code[entry] < NO_BOUND / 2 else ""
        trained = _span(guard.trained_low[entry], guard.trained_high[entry])
        yield f"{name} is valid {valid}{code}, and gives status 3 unless it is {trained}."


def _loops(policy: TaskPolicy) -> list[tuple[str, float, float]]:
    """Returns the name, the centre and the width of each of the PID's setpoints."""
    law = policy.law
    entries: Any = range(*law.setpoint_entries)
    if not entries:
        entries = abs(law.pid.estimate).argmax(axis=0)
    return [(law.observation_names[i], float(law.centre[i]), float(law.width[i])) for i in entries]


def _sum(factors: np.ndarray, names: list[str]) -> str:
    terms = [(factor, name) for factor, name in zip(factors, names, strict=True) if factor]
    if len(terms) == 1 and np.isclose(terms[0][0], 1, rtol=1e-6):
        return terms[0][1]
    return " ".join(f"{factor:+.7g} {name}" for factor, name in terms)


def _span(low: float, high: float) -> str:
    return "at any value" if high > NO_BOUND / 2 else f"from {low:.4g} to {high:.4g}"
