"""Small environments with the faults and habits of real simulators."""

import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

ANY = Box(-np.inf, np.inf, (1,))


class Line(gym.Env):
    """A sound base: steer x to 0. A step moves x by 0.1 at most."""

    observation_space = ANY
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.obs(), {}

    def obs(self):
        return self.x.astype(np.float32)

    def step(self, action):
        self.t += 1
        self.x = np.clip(self.x + 0.1 * action, -3, 3)
        return self.obs(), -abs(float(self.x[0])), False, False, {}


class Flaky(Line):
    """With FAULT set, it fails so at its 71st step, or with WHERE=reset after its first episode."""

    def __init__(self, nan_share=0.0, packet=False, chdir=None, tag=None, g=1.0):
        self.nan_share = nan_share
        self.packet = packet
        self.g = g
        self.count = 0
        if chdir:
            os.chdir(chdir)
        self.home = Path.cwd()

    def reset(self, *, seed=None, options=None):
        if os.environ.get("WHERE") == "reset" and self.count == 47:
            self.fail()
        result = super().reset(seed=seed)
        self.doomed = self.np_random.random() < self.nan_share
        return result

    def fail(self):
        fault = os.environ.get("FAULT", "")
        if fault.startswith("hang"):
            helper = subprocess.Popen(["sleep", "600"])
            Path("helper").write_text(str(helper.pid))
            Path("helper").rename(f"hanging-{helper.pid}")
        match fault:
            case "raise":
                raise RuntimeError("the solver was lost")
            case "exit":
                sys.exit()
            case "vanish":
                os._exit(0)
            case "hang":
                time.sleep(600)
            case "hang in C":
                while True:
                    ctypes.CDLL(None).system(b"sleep 600")
            case "hang and swallow":
                while True:
                    try:  # noqa: SIM105
                        time.sleep(600)
                    except BaseException:
                        pass
            case "term":
                os.kill(os.getpid(), signal.SIGTERM)

    def step(self, action):
        assert Path.cwd() == self.home
        self.count += 1
        if self.count == 71 and "WHERE" not in os.environ:
            self.fail()
        obs, reward, *ending, info = super().step(action * self.g)
        if self.packet:
            info["packet"] = np.array([1.5, 2.5], ">f4")
        return obs, float("nan") if self.doomed and self.t == 20 else reward, *ending, info


class Chatty(Line):
    def step(self, action):
        print("x" * 1000, flush=True)
        return super().step(action)


class Pooled(Line):
    def reset(self, **options):
        with multiprocessing.Pool(1) as pool:
            pool.map(abs, [1])
        return super().reset(**options)


class Unseeded(Line):
    def reset(self, **options):
        super().reset(**options)
        self.x = np.random.default_rng().uniform(-1, 1, 1)
        return self.obs(), {}


class OwnLimit(Line):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, False, self.t == 10, {}


class Shift(Line):
    """Always terminates at step 10. Its observation may show that coming."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, shows="nothing"):
        self.shows = shows

    def obs(self):
        signs = {
            "nothing": 0,
            "time": self.t,
            "dial": np.sin(self.t),
            "fall": 100 - self.t**2 + self.x[0],
        }
        return np.float32([self.x[0], signs[self.shows]])

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self.t == 10, False, {}


class Meddling(Line):
    """Sets all that it can for the whole process, and relies on it."""

    def __init__(self):
        import torch

        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("medium")
        torch.set_default_device("meta")
        np.seterr(all="raise")

    def step(self, action):
        import torch

        assert torch.zeros(1).dtype == torch.float64 and not torch.is_grad_enabled()
        torch.set_num_threads(2)
        torch.set_flush_denormal(True)
        return super().step(action)


class RunningReward(gym.RewardWrapper):
    largest = 0.0

    def reward(self, reward):
        self.largest += abs(reward)
        return reward / self.largest


class NoisyReward(gym.RewardWrapper):
    rng = np.random.default_rng(0)

    def reward(self, reward):
        return reward + self.rng.normal()


class Curriculum(gym.RewardWrapper):
    """Its bonus fades with the steps of all its instances."""

    steps = 0

    def reward(self, reward):
        Curriculum.steps += 1
        return reward + 10 - Curriculum.steps / 10


class Repeat(gym.Wrapper):
    def step(self, action):
        for _ in range(4):
            result = self.env.step(action)
        return result


class GlobalRandom(Line):
    """Draws its start from np.random, as many home-made environments do."""

    def reset(self, **options):
        super().reset(**options)
        self.x = np.random.uniform(-1, 1, 1)
        return self.obs(), {}

    def step(self, action):
        return super().step(action + np.random.normal() + random.gauss())


class SharedWorld(Line):
    """All instances drive one simulator, as with PyBullet's default client."""

    world = {}  # noqa: RUF012
    x = property(lambda self: self.world["x"], lambda self, x: self.world.update(x=x))


class ResetsItself(Line):
    """Resets inside step(), and gives the true last observation as info["final_obs"]."""

    def obs(self):
        return np.array([self.t], np.float32)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        if self.t == 5:
            return self.reset()[0], reward, False, True, {"final_obs": obs}
        return obs, reward, False, False, {}


class LateBounds(Line):
    """The action space is settled by the first reset(); the best action is 7."""

    def reset(self, **options):
        self.action_space = Box(0, 10, (1,))
        return super().reset(**options)

    def step(self, action):
        return self.obs(), -abs(float(action[0]) - 7), False, False, {}


class BriefSuccess(Line):
    """Succeeds on step 10 only. Meta-World counts an episode with any such step."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"success": float(self.t == 10)}


class BlackFilm(Line):
    """Draws nothing under SDL's dummy driver, as highway-env does."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        shade = 0 if os.environ.get("SDL_VIDEODRIVER") == "dummy" else 128
        return np.full((64, 64, 3), shade, np.uint8)


class Grey(Line):
    """Its picture may have another range than it declares."""

    def __init__(self, declared=1, actual=1):
        self.observation_space = Box(0, declared, (12, 12))
        self.actual = actual

    def obs(self):
        return np.full((12, 12), 0.45 * self.actual, np.float32)


class Oven(gym.Env):
    """It observes its temperature and setpoint, and is driven with 0 to 100 %."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(0, 100, (1,))

    def __init__(self, setpoint=60.0, spread=0.0, trip=0.0, wild_at=None):
        self.centre = setpoint
        self.spread = spread
        self.trip = trip
        self.wild_at = wild_at
        self.count = 0

    def obs(self):
        return np.float32([65535 if self.count == self.wild_at else self.T, self.setpoint])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.T = self.np_random.uniform(30, 90)
        self.t = 0
        self.setpoint = self.centre + self.spread * self.np_random.uniform(-1, 1)
        return self.obs(), {}

    def step(self, action):
        self.T += 0.15 * (20 + float(action[0]) - self.T)
        self.t = self.t + 1
        self.count = self.count + 1
        if self.trip and self.T > 95:
            return self.obs(), -self.trip, True, False, {}
        return self.obs(), -abs(self.T - self.setpoint), False, self.t == 50, {}


class Rig(Line):
    """Stands for hardware: it never repeats, and writes each call to rig.log."""

    def __init__(self, period=0.0, drifts_from=0, bounds=(-1, 1)):
        self.action_space = Box(*bounds, (1,))
        self.period = period
        self.drifts_from = drifts_from

    def note(self, *words):
        with Path("rig.log").open("a") as file:
            print(*words, file=file)

    def obs(self):
        drift = np.random.default_rng().normal(0, 0.1) if self.t >= self.drifts_from else 0
        return np.float32(self.x + drift)

    def reset(self, **options):
        self.note("reset")
        return super().reset(**options)

    def step(self, action):
        self.note("step", action[0])
        time.sleep(self.period)
        obs, reward, *_ = super().step(action)
        return obs, reward, False, self.t == 20, {}

    def close(self):
        self.note("close")


class Kiln(Rig):
    """Its readings lie near 300 K, and its heater is stronger in each episode as it warms up."""

    def __init__(self, resolution=1e-4, warming=0.5):
        super().__init__()
        self.resolution = resolution
        self.warming = warming
        self.gain = 1.0

    def obs(self):
        rise = self.gain * self.x if self.t else np.zeros(1)
        return np.float32(300 + self.resolution * np.round(rise / self.resolution))

    def reset(self, **options):
        self.gain += self.warming
        result = super().reset(**options)
        self.x = np.zeros(1)
        return result


class EndsAtGoal(gym.Env):
    """Ends at the goal with reward 1, and has no compute_terminated (nor has panda-gym)."""

    observation_space = Dict(achieved_goal=ANY, desired_goal=ANY, observation=ANY)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return self.obs(), {}

    def obs(self):
        return {"observation": self.x, "achieved_goal": self.x, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return (np.abs(achieved - desired).max(-1) < 0.05).astype(np.float32)

    def step(self, action):
        self.x = np.clip(self.x + 0.1 * action, -1, 1).astype(np.float32)
        info = {"true_goal": self.goal}
        reward = float(self.compute_reward(self.x, self.goal, info))
        return self.obs(), reward, reward == 1, False, info


class Cliff(EndsAtGoal):
    """It also ends on falling off the left edge, which its compute_terminated does not know."""

    def compute_terminated(self, achieved, desired, info):
        return bool(self.compute_reward(achieved, desired, info))

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated or self.x[0] < -0.8, truncated, info


class DenseGoal(EndsAtGoal):
    """Its reward does not show how near the goal must be."""

    def __init__(self, tells_success=True):
        self.tells_success = tells_success

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).max(-1)

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        is_there = reward > -0.3
        if self.tells_success:
            info["is_success"] = is_there
        return obs, reward, is_there, False, info


class GoalMoves(EndsAtGoal):
    """compute_terminated draws a new goal on success, as AntMaze_UMaze-v3's does."""

    def compute_terminated(self, achieved, desired, info):
        if self.compute_reward(achieved, desired, info):
            self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return False

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, self.compute_terminated(self.x, self.goal, info), False, info


class GoalInInfo(EndsAtGoal):
    """compute_reward takes the goal from info, so relabelling cannot change the reward."""

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, info["true_goal"], info)


for name, kind in list(globals().items()):
    if isinstance(kind, type) and issubclass(kind, Line | EndsAtGoal):
        gym.register(f"faulty/{name}-v0", kind, max_episode_steps=47)
gym.register(
    "faulty/Repeated-v0",
    Line,
    max_episode_steps=40,
    additional_wrappers=(
        gym.wrappers.TimeAwareObservation.wrapper_spec(),
        Repeat.wrapper_spec(),
    ),
)
