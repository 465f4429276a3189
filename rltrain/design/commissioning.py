"""From a task to the loop that training starts from: a tuned PID, and what it has to remember."""

import math
from collections.abc import Callable

import numpy as np

from rltrain.controllers.loop import Loop
from rltrain.controllers.pid import Pid
from rltrain.design import holding
from rltrain.design.bench import Bench, Learning
from rltrain.design.step_tests import Responses
from rltrain.design.structure import Structure, estimator
from rltrain.design.tuning import FIRST_SEED, tune
from rltrain.plants.tasks import scenarios
from rltrain.support.errors import BadInput

SHORTEST_MEMORY, LONGEST_MEMORY = 4, 100  # samples
BELIEVED = 2.0  # a reading may lie so many times its usual range beyond that range
EPISODES = 32


def commission(bench: Bench, authority: float, length: int, warn: Callable[[str], None]) -> Loop:
    """`authority` is in standard deviations of the PID's commands. A `length` of 0 is chosen."""
    task, responses = bench.task, Responses.of(bench)
    responses.refuse_idle(bench)
    for remark in (*bench.model.remarks, *responses.remarks(bench)):
        warn(remark)
    structure = Structure(bench.process, responses)
    loop = _frame(bench, structure, length or _memory(bench, responses))
    vector = tune(bench, structure, loop)
    loop = _with_gains(loop, structure, vector)
    if not bench.process.environment:
        if not {*task.tracked} <= {*task.measured}:
            _calibrate(bench, structure, loop)
            loop = _with_gains(loop, structure, vector)
        corners = holding.corners(task, 3 * task.steps, load=0)
        holding.refuse_out_of_reach(bench.run(pid_alone(loop, bench), corners))
    controller = usual_episodes(bench, loop)
    process = bench.process
    is_kept = np.ones(EPISODES, bool) if process.lost is None else ~process.lost
    if is_kept.mean() < 0.5:
        raise BadInput(
            f"{task.file}: the plant blows up under the best PID that was found. {process.runaway} "
            "Check its signs, measure more of it, or start it nearer to its setpoint."
        )
    seen = np.array(controller.observations)[:, is_kept].reshape(-1, loop.obs_size)
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin = BELIEVED * np.maximum(high - low, loop.width)
    spread = process.commands[1:, is_kept].std(axis=(0, 1))
    ranges = {"lowest": low - margin, "highest": high + margin}
    return Loop.from_description(loop.describe() | ranges | {"authority": authority * spread})


def usual_episodes(bench: Bench, loop: Loop) -> Learning:
    """Plays the PID alone as in training, and returns it with all that it saw."""
    seeds, controller = range(FIRST_SEED, FIRST_SEED + EPISODES), pid_alone(loop, bench)
    bench.run(controller, scenarios.drawn(bench.model, seeds, bench.task.spread))
    return controller


def pid_alone(loop: Loop, bench: Bench) -> Learning:
    return Learning(loop, lambda _: 0 * loop.authority, bench.actions)


def _memory(bench: Bench, responses: Responses) -> int:
    """It covers the longest dead time, with the spread."""
    dead = responses.dead_times(len(responses.early(bench.task.steps))).max()
    spread = bench.task.spread * (scenarios.SAMPLES + scenarios.DELAY_SHARE * dead)
    return min(max(math.ceil(dead + spread) + 1, SHORTEST_MEMORY), LONGEST_MEMORY)


def _frame(bench: Bench, structure: Structure, length: int) -> Loop:
    task, cost, actuators = bench.task, bench.process.cost, bench.process.actuators
    entries = task.measured + task.tracked
    safe = np.array([i.safe for i in task.inputs.values()], float)
    return Loop(
        pid=structure.pids(np.zeros((1, structure.size))),
        length=length,
        centre=cost.centre[entries],
        width=cost.width[entries],
        lowest=np.full(len(entries), -np.inf),
        highest=np.full(len(entries), np.inf),
        rate=actuators.rate,
        first=actuators.start,
        safe=actuators.scaled(safe).clip(-1, 1),
        authority=np.zeros(len(safe)),
        observation_names=task.observation_names(),
        input_names=list(task.inputs),
    )


def _with_gains(loop: Loop, structure: Structure, vector: np.ndarray) -> Loop:
    """For one PID, whose vectors have no further axes."""
    gains = structure.pids(vector[None])._asdict()
    for name in Pid._fields[2:]:
        gains[name] = gains[name][0] if name[0] == "k" or name == "guard" else gains[name][0, 0]
    return Loop.from_description(loop.describe() | {"pid": gains})


def _calibrate(bench: Bench, structure: Structure, loop: Loop) -> None:
    """An output that is not measured is estimated so that it is right at rest."""
    task = bench.task
    held = bench.run(pid_alone(loop, bench), holding.corners(task, 3 * task.steps, load=1))
    if held.lost is None:
        rows = (held.outputs[-task.steps :].mean(axis=0) - held.cost.centre) / held.cost.width
        middle = rows.mean(axis=0)
        if np.ptp(rows[:, task.tracked], axis=0).min() > 0.1:  # a fixed setpoint shows no slope
            structure.estimate = estimator(rows - middle, task)
        structure.estimate_offset = (
            middle[task.tracked] - middle[task.measured] @ structure.estimate
        )
