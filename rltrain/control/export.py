"""What the templates of a task's controller need beside its network."""

from collections.abc import Iterable

import numpy as np

from rltrain.control.controller import MOST_BAD, STEEP, TaskPolicy
from rltrain.export.c_network import Network, literal


def constants(policy: TaskPolicy) -> dict[str, list[float]]:
    loop = policy.law
    arrays = {
        **{f"reading_{k}": getattr(loop, k) for k in ("centre", "width", "lowest", "highest")},
        **{k: getattr(loop.pid, k) for k in ("smoothing", "band", "rest", "tracking")},
        "action_first": loop.first,
        "rate": loop.rate,
        **({} if policy.is_pid else {"authority": loop.authority}),
    }
    return {name: values.tolist() for name, values in arrays.items()}


def costs(policy: TaskPolicy, network: Network) -> tuple[int, int, int]:
    """The bytes of state and of stack, and the multiplications."""
    loop, pid = policy.law, policy.law.pid
    past, inputs = (0, 0) if policy.is_pid else (sum(loop.widths[5:7]), loop.size)
    state = 3 + 2 * loop.action_size + loop.obs_size + loop.sensors + past
    own = 3 * loop.obs_size - 2 * loop.sensors + 2 * loop.action_size
    gains = pid.estimate, pid.kp, pid.ki, pid.kw, pid.ks, pid.kd, pid.guard, pid.guard
    products = sum(map(np.count_nonzero, gains)) + own + network.multiplications
    return 4 * state, 4 * (state + own + inputs + sum(network.arrays.values())), int(products)


def _terms(gains: Iterable[float], array: str = "") -> str:
    """Each gain that is not zero, times its entry of the array, to be added to something."""
    return "".join(
        f" {'-' if gain < 0 else '+'} {literal(abs(gain))}" + (f" * {array}[{i}]" if array else "")
        for i, gain in enumerate(gains)
        if gain
    )


FOR_TEMPLATES = {"terms": _terms, "steep": STEEP, "most_bad": MOST_BAD}
