"""The plants of the task files here, as f(t, x, u, params). Each file names one."""

import math


def motor(t, x, u, params):
    """The geared DC servo of motor.py, in degrees and seconds."""
    speed = math.radians(x[1])
    volts, load = u
    torque = 0.25 * (volts - 0.25 * speed) / 2.0 - 0.03 * speed - load
    return [x[1], math.degrees(torque / params["inertia"])]


def reactor(t, x, u, params):
    """A stirred tank with an exothermic reaction, in minutes (Seborg et al., example 2.5)."""
    concentration, temperature = x
    coolant, feed = u
    rate = 7.2e10 * math.exp(-8750 / temperature) * concentration
    heat = 5e4 / 239 * rate + 5e4 / 23900 * (coolant - temperature)
    return [1 - concentration - rate, feed - temperature + heat]


def two_mass(t, x, u, params):
    """A motor that drives its load through an elastic shaft, in seconds."""
    motor_speed, twist, load_speed = x
    torque, load = u
    shaft = 10 * twist + 0.02 * (motor_speed - load_speed)
    return [(torque - shaft) / 0.01, motor_speed - load_speed, (shaft - load) / params["inertia"]]


def pendulum(t, x, u, params):
    """Gymnasium's Pendulum-v1, whose motor is too weak to lift it directly. 0 is upright."""
    angle, spin = x
    return [spin, 15 * math.sin(angle) + 3 * u[0]]


def pendulum_out(t, x, u, params):
    sine = math.sin(x[0])
    cosine = math.cos(x[0])
    return [math.atan2(sine, cosine), sine, cosine, x[1]]


def kiln(t, x, u, params):
    """A burner heats a kiln through a lag, and cold feed cools it, in seconds."""
    temperature, flame = x
    gas, feed = u
    return [(20 + flame - 4 * feed - temperature) / 60, (2 * gas - flame) / 15]
