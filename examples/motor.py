"""A Gymnasium environment that is not registered, and two PID controllers for it.

A geared DC servo: 20 ms sampling, a two-sample actuator delay, an unknown load, and only a noisy
position measured. motor.yaml is the same servo as a control task.
`python motor.py > pid_log.csv` writes a log of the loosely tuned PID at work.
"""

from collections import deque

import gymnasium as gym
import numpy as np


class Motor(gym.Env):
    """obs = [measured angle (deg), setpoint (deg)], action = armature voltage (V)."""

    def __init__(
        self, J=0.02, b=0.03, K=0.25, R=2.0, delay=2, noise_deg=0.3, load=0.15, J_spread=0.0
    ):
        self.nominal_J = J  # the inertia, in kg m^2
        self.J_spread = J_spread  # the share by which an episode's inertia may differ
        self.b = b  # the viscous friction, in N m s
        self.K = K  # the motor constant, in N m/A
        self.R = R  # the armature's resistance, in ohms
        self.delay = delay  # in samples
        self.noise_deg = noise_deg
        self.max_load = load  # in N m
        self.dt = 0.02
        self.horizon = 150
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-12.0, 12.0, (1,), np.float32)

    def observe(self):
        measured = np.degrees(self.angle) + self.np_random.normal(0, self.noise_deg)
        return np.array([measured, self.setpoint], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.setpoint = self.np_random.uniform(-90, 90)
        self.load = self.np_random.uniform(-1, 1) * self.max_load
        self.J = self.nominal_J * (1 + self.J_spread * self.np_random.uniform(-1, 1))
        self.angle = 0.0
        self.speed = 0.0
        self.t = 0
        self.queue = deque([0.0] * self.delay)
        return self.observe(), {}

    def step(self, action):
        volts = float(np.clip(action[0], -12, 12))
        self.queue.append(volts)
        delayed = self.queue.popleft()
        for _ in range(4):
            drive = self.K * (delayed - self.K * self.speed) / self.R
            torque = drive - self.b * self.speed - self.load
            self.speed += self.dt / 4 * torque / self.J
            self.angle += self.dt / 4 * self.speed
        self.t += 1
        error = abs(self.setpoint - np.degrees(self.angle))
        reward = -(error + 0.01 * volts * volts)
        info = {"abs_error_deg": error, "speed_rad_s": self.speed, "volts": volts}
        return self.observe(), reward, False, self.t >= self.horizon, info


class PID:
    """A PID controller, tuned by differential evolution on this environment's return.

    `band` limits the error that is integrated.
    """

    def __init__(self, kp=0.253, ki=1.01, kd=0.0325, dt=0.02, band=4.0):
        self.kp = kp
        self.ki = ki
        self.kd = kd
        self.dt = dt
        self.band = band
        self.reset()

    def reset(self):
        self.integral = 0.0
        self.previous = None
        self.speed = 0.0  # the filtered derivative of the measured angle

    def __call__(self, obs):
        angle, setpoint = obs
        error = setpoint - angle
        if self.previous is not None:
            self.speed += 0.7 * ((angle - self.previous) / self.dt - self.speed)
        self.previous = angle
        volts = self.kp * error + self.ki * self.integral - self.kd * self.speed
        if abs(volts) < 12:  # The integral would wind up in saturation.
            self.integral += min(max(error, -self.band), self.band) * self.dt
        return np.array([np.clip(volts, -12, 12)], np.float32)


class LoosePID(PID):
    """A loosely tuned PID controller, such as one may find in service."""

    def __init__(self):
        super().__init__(kp=0.2, ki=0.15, kd=0.03, band=np.inf)


if __name__ == "__main__":
    env = Motor()
    pid = LoosePID()
    print("episode,t_s,angle_deg,setpoint_deg,volts,reward,truncated")
    for seed in range(5000, 5100):
        obs, _ = env.reset(seed=seed)
        pid.reset()
        done = False
        while not done:
            seconds = round(env.t * env.dt, 2)
            volts = pid(obs)
            next_obs, reward, _, done, _ = env.step(volts)
            print(seed, seconds, *obs, volts[0], reward, int(done), sep=",")
            obs = next_obs
