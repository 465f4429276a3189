"""Compares rltrain's plants with python-control's and FMPy's own simulations.

scripts/declarations-check uses this too.
"""

import dataclasses
from contextlib import closing

import control
import fmpy
import numpy as np
from scipy import signal

from rltrain.config.schema import Env
from rltrain.control import scenarios
from rltrain.control.models import linear
from rltrain.control.models.fmu import Fmu
from rltrain.control.simulation import Simulation
from rltrain.control.task import Task

STEPS = 40
FORMS = ("tf", "ss", "nlsys", "scipy tf", "scipy zpk", "scipy ss")


def task_of(plant="plants:SYSTEM", dt=1, **keys):
    """Returns a task with these keys of a task file, without the cost of composing a run."""
    unset = {field.name: None for field in dataclasses.fields(Env)}
    usual = {
        "id": "task.yaml",
        "plant": plant,
        "dt": dt,
        "duration": STEPS * dt,
        "states": {},
        "inputs": {"u": {"min": -2, "max": 2}},
        "outputs": {"y": {"setpoint": [-1, 1]}},
        "disturbances": {},
        "parameters": {},
    }
    return Task.of(Env(**unset | usual | keys))


def played(model, actions):
    """Returns the outputs as [step, output], with all else in the middle of its range."""
    with closing(model):
        simulation = Simulation(model)
        simulation.begin(scenarios.steady(model.task, 1, len(actions)))
        for action in actions:
            simulation.step(np.array(action, float, ndmin=2))
        return simulation.outputs[:, 0]


def error_of(found, expected):
    """Returns the largest error as a share of its signal's largest size."""
    sizes = np.abs(expected).max(axis=0)
    return float((np.abs(found - expected) / np.where(sizes > 0, sizes, 1)).max())


def linear_error(seed):
    """Returns the error on a random linear system, and a description of the system.

    The system is drawn with sizes near 1, where python-control simulates it well. rltrain gets it
    in other units of time, of each signal and of each state, with its signals shuffled by name.
    """
    rng = np.random.default_rng(seed)
    form = FORMS[seed % len(FORMS)]
    is_discrete, has_feedthrough = rng.random(2) < 0.5
    inputs = 1 if form in ("scipy tf", "scipy zpk") else rng.integers(1, 4)
    outputs = 1 if form in ("scipy tf", "scipy zpk") else rng.integers(1, 4)
    states = rng.integers(1, 6)
    a = rng.normal(size=(states, states)) / states**0.5
    a -= np.eye(states) * (np.linalg.eigvals(a).real.max() + rng.uniform(-0.08, 0.5))
    b = rng.normal(size=(states, inputs))
    c = rng.normal(size=(outputs, states))
    d = rng.normal(size=(outputs, inputs)) * has_feedthrough
    start = rng.normal(size=states) * (form in ("ss", "nlsys", "scipy ss"))
    commands = rng.uniform(-1, 1, (STEPS, inputs))
    # The referee takes two steps in a sample, and a dead time is a whole number of those.
    halves = control.ss(a, b, c, d).sample(0.5)
    delays = rng.integers(int(is_discrete and has_feedthrough), 5, inputs)
    held = np.repeat(commands, 2, axis=0)
    arrived = np.array([np.pad(held[:, j], (n, 5 - n)) for j, n in enumerate(delays)])
    arrived = arrived[:, : 2 * STEPS + 1]
    expected = control.forced_response(halves, None, arrived, start, squeeze=False).outputs
    if not is_discrete:  # A sensor is read just before a continuous plant's input changes.
        expected = expected - d @ np.diff(arrived, prepend=0)
    expected = np.array(expected)[:, ::2].T

    # SciPy's constructor drops a numerator's coefficients under 1e-14, so its scales stay near 1.
    decades = 0.5 if form == "scipy tf" else 4
    dt, *scales = (10 ** rng.uniform(-decades, decades, n) for n in (1, inputs, outputs, states))
    dt = dt.item()
    u_scale, y_scale, x_scale = scales
    if is_discrete:
        a, b = halves.A, halves.B
    system = _system(form, (a, b, c, d), scales, dt, is_discrete)
    expected = expected * y_scale
    orders = [np.arange(n) if "scipy" in form else rng.permutation(n) for n in map(len, scales)]
    u_order, y_order, x_order = orders
    sizes = np.abs(expected).max(axis=0)
    task = task_of(
        dt=dt,
        states={f"x{i}": float(start[i] * x_scale[i]) for i in x_order if start.any()},
        inputs={
            f"u{j}": {"min": -float(size), "max": float(size), "delay": float(delays[j] * dt / 2)}
            for j, size in zip(u_order, u_scale[u_order], strict=True)
        },
        outputs={f"y{i}": {"setpoint": [-float(sizes[i]), float(sizes[i])]} for i in y_order},
    )
    found = played(linear.model_of(system, task), (commands * u_scale)[:, u_order])
    kind = f"{form}, {'discrete' if is_discrete else 'continuous'}"
    return error_of(found, expected[:, y_order]), kind + ", feedthrough" * int(has_feedthrough)


def _system(form, matrices, scales, dt, is_discrete):
    """Returns the system in that form and those units. Its time was counted in samples."""
    a, b, c, d = matrices
    u_scale, y_scale, x_scale = scales
    speed = 1 if is_discrete else 1 / dt
    period = dt / 2 if is_discrete else 0
    timing = {"dt": period} if is_discrete else {}
    names = {
        "inputs": [f"u{j}" for j in range(len(u_scale))],
        "outputs": [f"y{i}" for i in range(len(y_scale))],
    }
    if form in ("tf", "scipy tf", "scipy zpk"):
        powers = speed ** np.arange(len(a) + 1)
        columns = [signal.ss2tf(a, b, c, d, j)[0] / size for j, size in enumerate(u_scale)]
        numerators = np.stack(columns, axis=1) * y_scale[:, None, None] * powers
        denominator = np.poly(a) * powers
        if form == "tf":
            denominators = np.broadcast_to(denominator, numerators.shape)
            return control.tf(numerators.tolist(), denominators.tolist(), period, **names)
        numerator = np.trim_zeros(numerators[0, 0], "f")
        if form == "scipy tf":
            return signal.TransferFunction(numerator, denominator, **timing)
        poles = np.roots(denominator)
        return signal.ZerosPolesGain(np.roots(numerator), poles, numerator[0], **timing)
    a = speed * x_scale[:, None] * a / x_scale
    b = speed * x_scale[:, None] * b / u_scale
    c = y_scale[:, None] * c / x_scale
    d = y_scale[:, None] * d / u_scale
    names["states"] = [f"x{i}" for i in range(len(a))]
    if form == "scipy ss":
        return signal.StateSpace(a, b, c, d, **timing)
    if form == "ss":
        return control.ss(a, b, c, d, period, **names)
    return control.nlsys(
        lambda t, x, u, params: a @ x + b @ u,
        lambda t, x, u, params: c @ x + d @ u,
        dt=period,
        **names,
    )


def fmu_error(file, seed):
    """Returns the error on an FMU whose numeric inputs move at random, in its second episode."""
    rng = np.random.default_rng(seed)
    model = fmpy.read_model_description(file, validate=False)
    experiment = model.defaultExperiment
    dt = float(model.coSimulation.fixedInternalStepSize or experiment.stepSize or 0.1)
    start = float(experiment.startTime or 0)
    steps = min(round((float(experiment.stopTime) - start) / dt * 0.8), 1000)
    kinds = ("Real", "Float", "Int", "UInt", "Boolean")
    numbers = [v for v in model.modelVariables if v.type.startswith(kinds)]
    inputs = [v for v in numbers if v.causality == "input"]
    outputs = [v for v in numbers if v.causality == "output"]
    commands = [_commands(variable, steps, rng) for variable in inputs]

    # FMPy interpolates its inputs, so each command is given at both ends of its sample.
    fields = [(v.name, values.dtype, v.shape) for v, values in zip(inputs, commands, strict=True)]
    table = np.zeros(2 * steps, [("time", float), *fields])
    table["time"] = start + dt * np.repeat(np.arange(steps + 1), 2)[1:-1]
    for variable, values in zip(inputs, commands, strict=True):
        table[variable.name] = np.repeat(values, 2, axis=0)
    result = fmpy.simulate_fmu(
        str(file),
        validate=False,
        fmi_type="CoSimulation",
        stop_time=start + steps * dt,
        output_interval=dt,
        input=table if inputs else None,
        output=[variable.name for variable in outputs],
    )
    expected = np.column_stack([result[variable.name] for variable in outputs]).astype(float)

    task = task_of(
        plant=str(file),
        dt=dt,
        inputs={name: {"min": 0, "max": 1} for name in _entries(inputs)},
        outputs={name: {} for name in _entries(outputs)},
    )
    drives = np.column_stack([np.zeros((steps, 0)), *commands])[:, None]
    with closing(Fmu(task)) as fmu:
        found = [fmu.begin(scenarios.steady(task, 1, 1).draws, drives[0])]
        found += [fmu.step(k * dt, [dt], drives[[k]]) for k in range(steps)]
    return error_of(np.concatenate(found), expected)


def _commands(variable, steps, rng):
    values = rng.random((steps, *variable.shape))
    return values if variable.type.startswith(("Real", "Float")) else values.round().astype(int)


def _entries(variables):
    for variable in variables:
        for index in np.ndindex(variable.shape):
            yield variable.name + (str([i + 1 for i in index]) if index else "")
