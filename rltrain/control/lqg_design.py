"""Designs the LQG of lqg.py from a linear model, and from weights that may vary freely.

Vectors are columns here. The model (A, B, C) of linearisation.py is first cut to the states that
matter in a closed loop, by balancing its two Riccati solutions (Jonckheere and Silverman, 1983).

Filter. A load d acts at each input and at each declared disturbance, and is a slow random walk.
A measured disturbance is a reading of its load. The Kalman gain L comes from the drifts of those
walks, a white noise at each input, and the sensors' noise.

Regulator. Its state is z = (x, u'), and its input the move u - u'. The gain K minimises the sum of
the weighted squares of the outputs, of their changes, of the inputs and of the moves. Then

    u = u' - K (z - zs)        where zs is the steady state for the setpoints and the loads d

Offset. With F = (I - A + B K)^-1 for z, a further command v and the innovation n leave the estimate
at rest at zs + F (B v + L n). So the errors are zero exactly if v = -M n, with

    M = (C F B)^+ (C F L + E)        where E n is the part of an output that the estimate misses

A bias at each input follows that v. A ramp would be trailed by C F zs samples, which is the lead.

Each weight is a number that suits scaled signals, times exp(2 v) for an entry v of the vector.
"""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import block_diag, solve_discrete_are

from rltrain.control.linearisation import Plant
from rltrain.control.lqg import Lqg
from rltrain.control.pid_structure import LARGEST_ENTRY, Structure, aims, parts_of
from rltrain.control.simulation import Simulation

MOST_STATES = 30  # A larger model would slow the tuning and swell the C, for little gain.
NEGLIGIBLE = 1e-4  # A state's characteristic value must pass this share of 1, or of the largest.
# In a duration, a load's estimate fades by this share. Loads that no reading tells apart would
# otherwise leave the Riccati equation without a solution.
LEAK = 0.01
TINY = 1e-9  # This keeps each weight matrix positive definite.
NOISE_FLOOR = 1e-3  # The filter trusts no sensor more than this, unless the tuning does.
DRIFT = 0.03  # A load drifts by this share of its range in a duration.
MEASURED_DRIFT = 30.0  # A measured disturbance counts as so many times faster, to be believed soon.
UNREGULATED_WEIGHT = 0.03
BIAS_LAG = 0.05  # At v = 0, the biases' time constant is this share of a duration.
SLOWEST_BIAS = 4.0  # It is at most so many durations, so that any offset goes in the end.
# Near the setpoints, the network's correction is cancelled with a time constant of this share of a
# duration. A shorter one would leave the network too little say, and a longer one a slow tail.
WASHOUT = 0.05


class LqgStructure:
    """The map from vectors v to LQGs. It raises LinAlgError for a model that allows none."""

    def __init__(self, simulation: Simulation, plant: Plant, pid: Structure) -> None:
        task = simulation.task
        self.task = task
        self.cost = simulation.cost
        self.inputs = len(task.inputs)
        self.regulated = list(dict.fromkeys(pid.regulated))
        self.estimate = pid.estimate[:, [pid.regulated.index(i) for i in self.regulated]]
        self.move_scale = task.steps / 20 / pid.loop_units**2
        signals = list(task.outputs.values())
        self.weighed = [i for i, y in enumerate(signals) if y.measured or y.figures]
        self.plant = _reduced(plant, self.weighed, 1 - LEAK / task.steps)
        widths = pid.reading_widths
        self.noise = np.array([sensor.noise or 0.0 for sensor in task.sensors]) / widths

        a = self.plant.a
        b = self.plant.b
        states, loads = b.shape
        fed = self.inputs + np.array(task.fed_forward, int)
        # The filter's state is (x, d).
        self.model = np.block([[a, b], [np.zeros((loads, states)), np.eye(loads)]])
        self.model[states:] *= 1 - LEAK / task.steps
        self.drive = np.pad(b[:, : self.inputs], ((0, loads), (0, 0)))
        self.sensing = block_diag(self.plant.sensed, np.eye(loads)[fed])
        self.drift = np.full(loads, DRIFT**2 / task.steps)
        self.drift[fed] *= MEASURED_DRIFT**2
        # The regulator's state is (x, u').
        self.moved = np.vstack([b[:, : self.inputs], np.eye(self.inputs)])
        self.held = np.hstack([np.pad(a, ((0, self.inputs), (0, 0))), self.moved])
        self.outputs = np.pad(self.plant.outputs, ((0, 0), (0, self.inputs)))
        self.for_loads, self.for_setpoints = self._steady_states()

        count = len(self.regulated)
        self.shapes = {  # These are the parts of v, in order.
            "outputs": (1, len(self.weighed)),
            "changes": (1, len(self.weighed)),
            "moves": (1, self.inputs),
            "inputs": (1, 1),
            "drifts": (1, loads),
            "jolts": (1, self.inputs),
            "noise": (1, len(self.noise)),
            "band": (1, count),
            "bias": (1, 1),
            "aim": (1, 0 if task.tracked else count),
        }
        self.size = sum(rows * columns for rows, columns in self.shapes.values())
        self.first_guess = self._designed(np.zeros(self.size))

    def _steady_states(self) -> list[np.ndarray]:
        """Returns the steady (x, u) as matrices on the loads and on the setpoints."""
        states, loads = self.plant.b.shape
        # The equations of motion outweigh the setpoints, in case those cannot all be held.
        weight = 100 * self.task.steps
        motion = weight * (self.held - np.eye(len(self.held)))[:states]
        wanted = block_diag(-weight * self.plant.b, np.eye(len(self.regulated)))
        equations = np.vstack([motion, self.outputs[self.regulated]])
        return np.hsplit(np.linalg.lstsq(equations, wanted, rcond=1e-13)[0], [loads])

    def guesses(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns vectors whose regulators and filters run from slow to fast."""
        vectors = rng.normal(0, 0.7, (count, self.size))
        parts = parts_of(vectors, self.shapes)
        for name in ("moves", "changes", "drifts", "jolts"):
            parts[name] += rng.normal(0, 1.5, (count, 1, 1))
        return vectors

    def with_faster_integral(self, vector: np.ndarray, factor: float) -> np.ndarray:
        vectors = vector[None].copy()
        bias = parts_of(vectors, self.shapes)["bias"]
        bias[:] = bias.clip(min=np.log(BIAS_LAG / SLOWEST_BIAS)) + np.log(factor)
        return vectors[0]

    def bases(self, vectors: np.ndarray) -> Lqg:
        """Returns an LQG for each vector. Each array is [vector, row, column]."""
        fields: Iterable[tuple[np.ndarray, ...]] = zip(*map(self.base, vectors), strict=True)
        return Lqg._make(np.stack([np.atleast_2d(x) for x in field]) for field in fields)

    def base(self, vector: np.ndarray) -> Lqg:
        try:
            return self._designed(vector)
        except (np.linalg.LinAlgError, ValueError):  # Extreme weights defeat the Riccati solver.
            return self.first_guess

    def _designed(self, vector: np.ndarray) -> Lqg:
        clipped = vector[None].clip(-LARGEST_ENTRY / 2, LARGEST_ENTRY / 2)
        v = {name: part[0, 0] for name, part in parts_of(clipped, self.shapes).items()}
        weights = {name: np.exp(2 * part) for name, part in v.items()}
        states = len(self.plant.a)
        covariance, noise = self._filter(weights)
        kalman = _gain(covariance, self.sensing, noise)
        gain = self._regulator(weights)
        outputs = self.outputs[self.regulated]

        rest = outputs @ np.linalg.inv(np.eye(len(self.held)) - self.held + self.moved @ gain)
        unexplained = self.estimate.T @ (np.eye(len(noise)) - self.sensing @ kalman)
        inverse = np.linalg.pinv(rest @ self.moved)
        # The biases join the filter's state, as a lag on -M n.
        pace = 1 / (1 + self.task.steps * min(BIAS_LAG / np.exp(v["bias"][0]), SLOWEST_BIAS))
        of_innovation = -inverse @ (rest[:, :states] @ kalman[:states] + unexplained)
        kalman = np.vstack([kalman, pace * of_innovation])
        model = block_diag(self.model, (1 - pace) * np.eye(self.inputs))
        drive = np.pad(self.drive, ((0, self.inputs), (0, 0)))
        sensing = np.pad(self.sensing, ((0, 0), (0, self.inputs)))
        identity = np.eye(len(model))

        remaining = identity - kalman @ sensing
        steady = np.linalg.solve(
            identity - remaining @ model, np.hstack([kalman, remaining @ drive])
        )
        # At a start, the plant may rest at any setpoint, and a measured disturbance anywhere.
        sources = block_diag(self.for_setpoints[:states], np.diag(self.drift > self.drift[0]))
        first = _gain(covariance + sources @ sources.T, self.sensing, noise)
        aim = 0.0 if self.task.tracked else aims(self.cost, self.regulated, v["aim"])
        return Lqg(
            y0=np.pad(self.plant.y0[self.task.measured], (0, len(self.task.feedforward))),
            u0=self.plant.u0,
            model=(model - identity).T,
            drive=drive.T,
            sensing=sensing.T,
            kalman=kalman.T,
            aim=self.plant.y0[self.regulated] - aim,
            outputs=(outputs[:, :states] @ identity[:states]).T,
            unexplained=unexplained.T,
            band=np.exp(v["band"]),
            feedback=np.hstack([-gain[:, :states], gain @ self.for_loads, np.eye(self.inputs)]).T,
            inertia=(np.eye(self.inputs) - gain[:, states:]).T,
            reference=(gain @ self.for_setpoints).T,
            # A correction that moves no setpoint's output, as among spare inputs, may stay.
            washout=(inverse @ rest @ self.moved).T / (1 + WASHOUT * self.task.steps),
            first=np.pad(first, ((0, self.inputs), (0, 0))).T,
            steady=steady[:, : len(noise)].T,
            steady_drive=steady[:, len(noise) :].T,
            lead=np.diag(rest @ self.for_setpoints),
        )

    def _filter(self, weights: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the covariances of the prediction's error and of the sensors' noise."""
        jolts = self.drive * NOISE_FLOOR * weights["jolts"] ** 0.5
        drifts = np.pad(self.drift * weights["drifts"], (len(self.plant.a), 0))
        process = jolts @ jolts.T + np.diag(drifts + TINY * NOISE_FLOOR)
        noise = np.diag((self.noise**2 + NOISE_FLOOR**2) * weights["noise"])
        scale = noise.max()  # The solver is more accurate near 1.
        solution = solve_discrete_are(self.model.T, self.sensing.T, process / scale, noise / scale)
        return scale * solution, noise

    def _regulator(self, weights: dict[str, np.ndarray]) -> np.ndarray:
        """Returns K."""
        states = len(self.plant.a)
        usual = np.where(np.isin(self.weighed, self.regulated), 1, UNREGULATED_WEIGHT)
        outputs = self.outputs[self.weighed]
        changes = self.task.steps / 100 * outputs @ (self.held - np.eye(len(self.held)))
        q = outputs.T * usual * weights["outputs"] @ outputs
        q += changes.T * usual * weights["changes"] @ changes
        q += np.diag(np.pad(1e-3 * self.move_scale * weights["inputs"], (states, 0)) + TINY)
        r = np.diag(self.move_scale * weights["moves"])
        p = solve_discrete_are(self.held, self.moved, (q + q.T) / 2, r)
        return _gain(p, self.moved.T, r).T @ self.held


def _gain(covariance: np.ndarray, sensing: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Returns P C' (C P C' + V)^-1, which is the gain of a filter and, transposed, a regulator."""
    return np.linalg.solve(sensing @ covariance @ sensing.T + noise, sensing @ covariance).T


def _reduced(plant: Plant, weighed: list[int], discount: float) -> Plant:
    """Returns the balanced model of the states that matter.

    The discount lets the Riccati equations ignore an integrator that nothing moves or reads.
    """
    a = discount * plant.a
    b = plant.b
    c = np.vstack([plant.outputs[weighed], plant.sensed])
    observed = _root(solve_discrete_are(a, b, c.T @ c, np.eye(b.shape[1])))
    reached = _root(solve_discrete_are(a.T, c.T, b @ b.T, np.eye(len(c))))
    left, values, right = np.linalg.svd(observed.T @ reached)
    order = min(np.count_nonzero(values > NEGLIGIBLE * min(values[0], 1)), MOST_STATES)
    to_old = reached @ right[:order].T / np.sqrt(values[:order])
    to_new = (observed @ left[:, :order] / np.sqrt(values[:order])).T
    return Plant(
        a=to_new @ plant.a @ to_old,
        b=to_new @ b,
        outputs=plant.outputs @ to_old,
        sensed=plant.sensed @ to_old,
        # A loop that comes to rest at 0 leaves dust, which would be too small for a float32.
        y0=plant.y0 * (np.abs(plant.y0) > TINY),
        u0=plant.u0 * (np.abs(plant.u0) > TINY),
    )


def _root(matrix: np.ndarray) -> np.ndarray:
    """Returns R with R R' equal to the matrix, which may be singular."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0))
