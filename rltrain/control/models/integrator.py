"""Solves dx/dt = f(t, x), stiff or not, with a step size that follows the error and the events.

A span begins with Dormand and Prince's explicit pair of orders 5 and 4 (Hairer, Norsett and Wanner,
Solving Ordinary Differential Equations I, section II.5). If the plant proves stiff, the rest of it
goes to the linearly implicit Euler step with extrapolation (volume II, section IV.9). With
J = df/dx at its start, that takes a step of size H in k = 1, ..., ORDER substeps of size h = H / k:

    (I - h J) (x[i + 1] - x[i]) = h f(t + i h, x[i]) + h^2 df/dt,     T[k, 1] = x[k] - x[0]
    T[k, j + 1] = T[k, j] + (T[k, j] - T[k - 1, j]) (k - j) / j

Either method gives two results, whose difference estimates the error. That decides whether the step
is accepted (error <= 1), and how long the next one is:

    error = max over the states of |difference| / (TOLERANCE |x|)
    next H = SAFETY H error^(-1/5)

Each state is judged by its own size, which is how far it has moved in the episode so far.

f is smooth while its guards stay above zero (see switching.py). A parabola through each guard's
values at the start, the middle and the end of a step shows whether the guard falls below zero. If
it does, the step is tried again up to the parabola's first root. A function that is not compiled
has no guards, and a step may move each of its states only by a stride (see bumps.py).

An attempt is a fixed sequence of arithmetic, with `where` in place of `if`. That lets the same code
run on arrays with an entry for each simulation, and on the compiler's symbols.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rltrain.compiler.scalar.matrices import inverse, jacobian, times
from rltrain.compiler.scalar.symbols import (
    apply,
    is_number,
    largest,
    maximum,
    minimum,
    pack,
    unpack,
    where,
)

TOLERANCE = 1e-7  # A step's relative error is about that of the float32 which a policy reads.
MOST_OFFSET = 10  # The error of a state far from zero is relative to at most so many sizes.
ERROR_FLOOR = 1e-12  # A state near zero may err by this share of its size.
SMALLEST = 1e-30  # Any state may err by this much, which lets one start from exactly zero.
LEAST_SIZE = 1e-4  # A state's size is at least this share of its value, for rounding's sake.
EARLY_SIZE = 1e-5  # It is also at least the state's change, at its slope, in this share of a span.
EARLY_STEPS = 1e3  # That time is at most so many steps, or a blow-up would lift its own tolerance.
SAFETY = 0.9  # The next step is a little shorter than the estimate allows, so that it passes.
MOST_GROWTH = 5.0  # A step grows by at most this factor, since the error estimate is local.
LEAST_GROWTH = 0.1  # A step shrinks by at most this factor, for the same reason.
SHORTEST_STEP = 1e-15  # This share of a span is lost in the time's rounding, so it always passes.
STIFF = 100  # A plant is stiff if the rest of the span is so many of its fastest time constants.
MOST_EXPLICIT = 300  # The explicit method gives way after so many attempts, whatever the cause.
ORDER = 6  # A higher order takes longer implicit steps, but calls f about ORDER^2 / 2 times.
MOST_SKIPPED = 1e-5  # An implicit step may skip a transient of this share of a state's size.
STRICTNESS = 1e6  # A step of a whole span gets so many times less slack inside a boundary layer.
NUDGE = 1e-8  # A difference quotient moves a state by this share, the root of float64's rounding.
JITTER = 1e-13  # What moving the states by this share does to a step is put down to rounding.

# Dormand and Prince's tableau. The last stage is taken at the result.
STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


class Problem(NamedTuple):
    """The equations, as switching.py gives them. Those without switches have only `rates`."""

    rates: Callable[..., Any]
    modes: Callable[..., Any] | None
    guards: Callable[..., Any] | None
    longest_step: float
    most_attempts: float
    strides: Callable[..., Any] | None = None


class Progress(NamedTuple):
    """How far the integration of one span has come."""

    goes_on: Any  # This is 0 once the span is done, or the method has given up on it.
    time_left: Any
    step: Any
    step_after_event: Any  # The search for an event shortens the steps only until it is passed.
    attempts: Any


class Span(NamedTuple):
    """What stays the same throughout a span."""

    end: Any
    length: Any
    origin: Any  # the state at the start of the episode
    constants: Any  # the inputs and the parameters


class Point(NamedTuple):
    """The start of a step."""

    time: Any
    x: Any
    held: Any
    slope: Any
    size: Any


class Trial(NamedTuple):
    """What a method has found for one step."""

    change: Any
    half_change: Any  # This is the change by the middle of the step, less exactly.
    error: Any  # This is the error of each state, as a multiple of the error allowed.
    rate: Any = 0.0  # This is 1 / the fastest time constant, if that limits the method's steps.


Method = Callable[[Callable[..., Any], Point, Any], Trial]


def attempt(
    method: Method, problem: Problem, span: Span, progress: Progress, x: Any, size: Any
) -> tuple[Progress, Any, Any]:
    """Tries one step, and returns the progress, the state and the states' sizes after it.

    If the state stops being finite, it becomes NaN and no time is left.
    """
    time = span.end - progress.time_left
    size = maximum(size, maximum(abs(x - span.origin), LEAST_SIZE * abs(x)))
    held = span.constants
    if problem.modes:
        held = problem.modes(time, x, held, size, span.length)
    slope = problem.rates(time, x, held)
    size = maximum(
        size, minimum(EARLY_SIZE * span.length, EARLY_STEPS * progress.step) * abs(slope)
    )
    start = Point(time=time, x=x, held=held, slope=slope, size=size)

    shortest = SHORTEST_STEP * span.length
    step = minimum(maximum(progress.step, shortest), progress.time_left)
    if problem.longest_step < math.inf:
        step = minimum(step, problem.longest_step)
    trial = method(problem.rates, start, step)
    error = largest(trial.error)
    if problem.strides:  # The fifth power makes the next step just short enough for its strides.
        moved = maximum(abs(trial.change), 2 * abs(trial.half_change))
        error = maximum(error, largest(moved / problem.strides(x)) ** 5)
    growth = minimum(SAFETY * (error + 1e-9) ** -0.2, MOST_GROWTH)
    next_step = step * where(growth > LEAST_GROWTH, growth, LEAST_GROWTH)  # NaN shrinks it too.
    is_accepted = where(error <= 1, 1.0, 0.0)

    after_event = 0.0
    if problem.guards:
        share, has_crossed = _first_event(problem.guards, start, trial, step, span.length)
        is_cut = is_accepted * (share < 1)
        is_accepted = is_accepted - is_cut
        is_past = is_accepted * has_crossed
        after_event = maximum(progress.step_after_event, is_cut * step)
        next_step = where(is_cut, share * step, maximum(next_step, is_past * after_event))
        after_event = (1 - is_past) * after_event

    is_forced = (1 - is_accepted) * (step <= shortest)
    x = where(is_accepted, x + trial.change, where(is_forced, x + step * slope, x))
    is_finite = largest(abs(x) + abs(slope)) < math.inf
    time_left = where(is_finite, progress.time_left - (is_accepted + is_forced) * step, 0.0)
    most_attempts = MOST_EXPLICIT if method is explicit else problem.most_attempts
    is_stiff = trial.rate * minimum(time_left, problem.longest_step) > STIFF
    attempts = progress.attempts + 1
    progress = Progress(
        goes_on=where(is_stiff, 0.0, time_left * (attempts < most_attempts)),
        time_left=time_left,
        step=where(is_forced, MOST_GROWTH * step, next_step),
        step_after_event=after_event,
        attempts=attempts,
    )
    return progress, where(is_finite, x, math.nan), size


def explicit(f: Callable[..., Any], start: Point, step: Any) -> Trial:
    slopes = [start.slope]
    changes = []
    for node, weights in zip(NODES, STAGES, strict=True):
        changes.append(step * _weighted(weights, slopes))
        slopes.append(f(start.time + node * step, start.x + changes[-1], start.held))
    # The last two stages share a time, so their difference shows how fast f changes with x.
    per_error = 1 / _allowed(start, changes[-1])
    rise = largest(abs(slopes[-1] - slopes[-2]) * per_error)
    run = largest(abs(changes[-1] - changes[-2]) * per_error)
    return Trial(
        change=changes[-1],
        half_change=0.5 * changes[-1] + step / 8 * (slopes[0] - slopes[-1]),
        error=abs(step * _weighted(ERROR_WEIGHTS, slopes)) * per_error,
        rate=rise / (run + 1),  # A difference within the tolerance may be mere rounding.
    )


def implicit(f: Callable[..., Any], start: Point, step: Any) -> Trial:
    time, x, held, slope, size = start
    nudges = NUDGE * (minimum(abs(x), size) + LEAST_SIZE * size) + SMALLEST + JITTER * abs(x)
    by_state = jacobian(f, time, x, held, slope, (x + nudges) - x)
    later = time + (math.sqrt(NUDGE) * step + JITTER * abs(time))
    by_time = (f(later, x, held) - slope) / (later - time)

    previous: list[Any] = []  # This is T[k - 1], and `row` is T[k].
    for k in range(1, ORDER + 1):
        h = step / k
        solver = inverse(by_state, h)
        drift = h * by_time
        slopes = [slope]
        changes = [times(solver, h * (slope + drift))]
        for i in range(1, k):
            slopes.append(f(time + i * h, x + changes[-1], held))
            changes.append(changes[-1] + times(solver, h * (slopes[-1] + drift)))
        row = [changes[-1]]
        for j, above in enumerate(previous, start=1):
            row.append(row[-1] + (row[-1] - above) * ((k - j) / j))
        previous = row

    # No substep has looked at f at the step's end. A jump there shows in the highest difference.
    slopes.append(f(time + step, x + changes[-1], held))
    weights = [(-1) ** i * math.comb(ORDER, i) for i in range(ORDER + 1)]
    skipped = times(solver, h * _weighted(weights, slopes))
    error = maximum(abs(row[-1] - row[-2]), abs(times(solver, skipped)))
    allowed = _allowed(start, row[-1])
    # A long step damps any fast motion, rightly or not, so it may skip only a small one.
    error = maximum(error, abs(skipped) * allowed / (allowed + MOST_SKIPPED * size))
    # A state that only rounding errors drive can meet no tolerance that is relative to itself.
    moved = pack([value * (1 + JITTER * math.sin(1 + i)) for i, value in enumerate(unpack(x))])
    jittered = f(time, moved, held)
    rounding = abs(times(solver, step * (jittered - slope)))
    return Trial(
        change=row[-1],
        half_change=changes[ORDER // 2 - 1] + 0.5 * (row[-1] - changes[-1]),
        error=where(rounding > error, 0.0, error / allowed),
    )


def _allowed(start: Point, change: Any) -> Any:
    """Returns the error that each state may have after this change."""
    value = maximum(abs(start.x), abs(start.x + change))
    reach = MOST_OFFSET * (start.size + abs(change))
    return TOLERANCE * minimum(value, reach) + ERROR_FLOOR * start.size + SMALLEST


def _first_event(
    guards: Callable[..., Any], start: Point, trial: Trial, step: Any, span: Any
) -> tuple[Any, Any]:
    """Returns the share of the step that is valid, and whether its end is just past an event."""
    time, x, held, _, _ = start
    # Past a layer's edge, the ramp gives more than the jump has, which only a short step can bear.
    # The middle of a step is too inexact for so thin a layer, so NaN leaves those guards out.
    strictness = 1 + STRICTNESS * step / span
    first = guards(time, x, held, strictness)
    middle = guards(time + step / 2, x + trial.half_change, held, math.nan)
    last = guards(time + step, x + trial.change, held, strictness)
    # The parabola is a s^2 + b s + c for s from 0 to 1. Its roots are where the guard is -1/2.
    a = where(is_number(middle), 2 * (first + last) - 4 * middle, 0.0)
    b = last - first - a
    c = first + 0.5
    discriminant = b * b - 4 * a * c
    dips = (b < 0) * (-b < 2 * a) * (discriminant > 2 * a)
    is_passed = maximum(dips, last < -1) * is_number(first)
    root = 2 * c / (apply("sqrt", discriminant) - b)
    root = where((root > 0) * (root < 1), root, 0.5)
    return -largest(where(is_passed, -root, -1.0)), largest(where(last < 0, 1.0, 0.0))


def _weighted(weights: Sequence[float], vectors: Sequence[Any]) -> Any:
    return sum(weight * vector for weight, vector in zip(weights, vectors, strict=True) if weight)
