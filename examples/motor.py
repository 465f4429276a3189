"""A plant as a Gymnasium class that is not registered, and two PID controllers for it.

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
        self.J0, self.b, self.K, self.R = J, b, K, R
        self.delay, self.noise_deg, self.max_load, self.J_spread = delay, noise_deg, load, J_spread
        self.dt, self.horizon = 0.02, 150
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-12.0, 12.0, (1,), np.float32)

    def _obs(self):
        return np.array(
            [np.degrees(self.th) + self.np_random.normal(0, self.noise_deg), self.ref], np.float32
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ref = self.np_random.uniform(-90, 90)
        self.load = self.np_random.uniform(-1, 1) * self.max_load
        self.J = self.J0 * (1 + self.J_spread * self.np_random.uniform(-1, 1))
        self.th = self.w = 0.0
        self.t = 0
        self.queue = deque([0.0] * self.delay)
        return self._obs(), {}

    def step(self, action):
        u = float(np.clip(action[0], -12, 12))
        self.queue.append(u)
        v = self.queue.popleft()
        for _ in range(4):
            torque = self.K * (v - self.K * self.w) / self.R - self.b * self.w - self.load
            self.w += self.dt / 4 * torque / self.J
            self.th += self.dt / 4 * self.w
        self.t += 1
        err = self.ref - np.degrees(self.th)
        reward = -(abs(err) + 0.01 * u * u)
        info = {"abs_error_deg": abs(err), "speed_rad_s": self.w, "volts": u}
        return self._obs(), reward, False, self.t >= self.horizon, info


class PID:
    """Tuned by differential evolution on this plant's return. `band` limits the summed error."""

    def __init__(self, kp=0.253, ki=1.01, kd=0.0325, dt=0.02, band=4.0):
        self.kp, self.ki, self.kd, self.dt, self.band = kp, ki, kd, dt, band
        self.reset()

    def reset(self):
        self.i, self.prev, self.d = 0.0, None, 0.0

    def __call__(self, obs):
        y, r = obs
        if self.prev is not None:
            self.d += 0.7 * ((y - self.prev) / self.dt - self.d)
        self.prev = y
        u = self.kp * (r - y) + self.ki * self.i - self.kd * self.d
        if abs(u) < 12:
            self.i += min(max(r - y, -self.band), self.band) * self.dt
        return np.array([np.clip(u, -12, 12)], np.float32)


class LoosePID(PID):
    """As one may find it in service."""

    def __init__(self):
        super().__init__(0.2, 0.15, 0.03, band=np.inf)


if __name__ == "__main__":
    env, pid = Motor(), LoosePID()
    print("episode,t_s,angle_deg,setpoint_deg,volts,reward,truncated")
    for seed in range(5000, 5100):
        obs, over = env.reset(seed=seed)[0], False
        pid.reset()
        while not over:
            volts = pid(obs)
            following, reward, _, over, _ = env.step(volts)
            print(seed, round((env.t - 1) * env.dt, 2), *obs, volts[0], reward, int(over), sep=",")
            obs = following
