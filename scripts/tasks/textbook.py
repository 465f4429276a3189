"""The plants of the task files here, as f(t, x, u, params). Each is hard for a PID."""

import math


def cartpole(t, x, u, params):
    """An inverted pendulum, with the numbers of Michigan's control tutorials. 0 is upright."""
    cart = 0.5
    pole = 0.2
    arm = 0.3
    inertia = 0.006 + pole * arm**2
    _, speed, angle, spin = x
    coupling = pole * arm * math.cos(angle)
    force = u[0] + u[1] - 0.1 * speed + pole * arm * spin**2 * math.sin(angle)
    torque = pole * 9.81 * arm * math.sin(angle)
    determinant = (cart + pole) * inertia - coupling**2
    return [
        speed,
        (inertia * force - coupling * torque) / determinant,
        spin,
        ((cart + pole) * torque - coupling * force) / determinant,
    ]


def quadrotor(t, x, u, params):
    """A planar quadrotor (Tedrake, Underactuated Robotics, chapter 3), with Drake's numbers."""
    _, _, tilt, vy, vz, spin = x
    left, right, wind = u
    thrust = left + right
    sideways = (wind - thrust * math.sin(tilt)) / 0.486
    upwards = thrust * math.cos(tilt) / 0.486 - 9.81
    return [vy, vz, spin, sideways, upwards, 0.25 * (right - left) / 0.00383]


def tanks(t, x, u, params):
    """Four tanks in the non-minimum-phase setting of Johansson (2000), in cm, s and V."""
    holes = (0.071, 0.057, 0.071, 0.057)
    q1, q2, q3, q4 = (a * math.sqrt(2 * 981 * max(h, 1e-6)) for a, h in zip(holes, x, strict=True))
    first = 3.14 * u[0]
    second = 3.29 * u[1]
    return [
        (q3 - q1 + 0.43 * first + u[2]) / 28,
        (q4 - q2 + 0.34 * second) / 32,
        (0.66 * second - q3) / 28,
        (0.57 * first - q4) / 32,
    ]


def ph(t, x, u, params):
    """A strong acid and a strong base in a stirred tank, in minutes."""
    return [((u[0] - 50) * 2e-4 + u[1] - x[0]) / 2]


def ph_out(t, x, u, params):
    return [7 + 1.5 * math.asinh(x[0] / 2e-4) / math.log(10)]


def exchanger(t, x, u, params):
    """Two lags from the valve, and one from the inlet's temperature, in seconds."""
    return [(x[1] - x[0]) / 20, (0.8 * u[0] - x[1]) / 5, (u[1] - x[2]) / 25]


def exchanger_out(t, x, u, params):
    return [20 + x[0] + x[2]]


def oven(t, x, u, params):
    """A gain of 2 °C for each percent, with lags of 60 s and 15 s."""
    return [(20 - x[0] + x[1]) / 60, (2 * (u[0] + u[1]) - x[1]) / 15]


def room(t, x, u, params):
    """A room's air and wall, in hours, under a heater in kW and the outdoor temperature."""
    air, wall = x
    heat, outdoor = u
    return [wall - air + (outdoor - air) / 8 + heat, (air - wall + (outdoor - wall) / 10) / 4]


def boat(t, x, u, params):
    return [x[1], (u[0] - x[1]) / 2]


def compass(t, x, u, params):
    return [x[0] % 360]
