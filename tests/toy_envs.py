"""Small environments with known answers, and ones written as awkwardly as users write them."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


class Aim(gym.Env):
    """Shows a target; the reward is minus the squared miss. Ten steps, at best a return of 0."""

    observation_space = box([-1], [1])
    action_space = box([-1], [1])

    def __init__(self, scale=1.0, options=None):
        assert options is None or type(options) is dict, "kwargs must be plain values"
        self.scale = scale

    def show(self):
        return np.float32([self.target])

    def pay(self, action):
        space = self.action_space
        assert action.dtype == space.dtype and space.contains(action), action
        movable = space.low < space.high
        share = (action[movable] - space.low[movable]) / (space.high - space.low)[movable]
        return -self.scale * float(np.square(2 * share - 1 - self.target).mean())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.6, 0.6)
        return self.show(), {}

    def step(self, action):
        reward = self.pay(action)
        self.target = self.np_random.uniform(-0.6, 0.6)
        return self.show(), reward, False, False, {"miss": -reward, "label": "text"}


class Lopsided(Aim):
    action_space = box([7, -0.002, 3, -400], [9, 0.001, 3, -100])


class Grid(Aim):
    action_space = spaces.Box(-0.3, 0.3, (3, 2), np.float64)


class HalfFloat(Aim):
    action_space = spaces.Box(-0.1, 0.7, (2,), np.float16)


class TwoHands(Aim):
    action_space = spaces.Dict(left=box([0], [10]), right=box([-1, -1], [1, 1]))

    def pay(self, action):
        assert self.action_space.contains(action), action
        return -float(np.square(action["right"] - self.target).mean())


class Nested(Aim):
    observation_space = spaces.Dict(
        {
            "gear": spaces.Tuple([spaces.Discrete(2, start=5), box([-1], [1])]),
            "on": spaces.MultiBinary(3),
        }
    )

    def show(self):
        return {"on": np.int8([0, 1, 1]), "gear": (6, super().show())}


class Recycling(Aim):
    """Hands out one array over and over, and scribbles on the action."""

    array = None

    def show(self):
        if self.array is None:
            self.array = np.empty(1, np.float32)
        self.array[:] = self.target
        return self.array

    def step(self, action):
        result = super().step(action)
        action.fill(9)
        return result


class Kelvin(Aim):
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def show(self):
        return np.array([3e4 + 5e3 * self.target])


class Sloppy(Aim):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return list(obs), np.array([reward]), 0, 0, {"is_success": np.bool_(reward > -0.05)}


class Endless(Aim):
    pass


class Greedy(Aim):
    """Takes its options apart, and one has the name of an argument of gym.make."""

    def __init__(self, options, max_episode_steps):
        super().__init__(scale=options.pop("scale", 1) * max_episode_steps)


class Robot(Aim):
    busy = False

    def __init__(self):
        super().__init__()
        if Robot.busy:
            raise OSError("port taken")
        Robot.busy = True

    def close(self):
        Robot.busy = False


class Salary(Aim):
    """Pays 1 a step until the time limit: Q is 1 / (1 - gamma)."""

    def pay(self, action):
        return 1.0


class Unpaid(Aim):
    def pay(self, action):
        return 0.0


class OneShot(Salary):
    """Pays 1 and terminates: Q is 1."""

    def step(self, action):
        return self.show(), 1.0, True, False, {}


class Delayed(Aim):
    """The first action is paid for on the second step, which terminates. It should be 0.5."""

    observation_space = box([0, -1], [1, 1])

    def reset(self, *, seed=None, options=None):
        self.first = None
        return np.float32([0, 0]), {}

    def step(self, action):
        if self.first is None:
            self.first = float(action[0])
            return np.float32([1, self.first]), 0.0, False, False, {}
        return np.float32([1, self.first]), 1 - (self.first - 0.5) ** 2, True, False, {}


class Boundless(Aim):
    action_space = box([-1, -1, 0], [1, 1, np.inf])


class Vast(Aim):
    action_space = box([-3e38], [3e38])


class Stepper(Aim):
    action_space = spaces.Box(0, 4, (1,), np.int32)


class Camera(Aim):
    observation_space = spaces.Box(0, 255, (1080, 1920, 3), np.uint8)


class Misdeclared(Aim):
    def show(self):
        return np.zeros(3, np.float32)


class FourValues(Aim):
    def step(self, action):
        return self.show(), 0.0, False, {}


class Faulty(Aim):
    """Goes wrong in the given way at its step `at`."""

    def __init__(self, fault=None, at=150):
        super().__init__()
        self.fault = fault
        self.left = at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.left -= 1
        if self.left == 0:
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            obs = obs + np.inf if self.fault == "observation" else obs
            reward = {"reward": np.nan, "huge": 3e38}.get(self.fault, reward)
            if self.fault == "unpicklable":
                raise ValueError("stuck valve", lambda: None)
            assert self.fault != "bug", "the user's own mistake"
        return obs, reward, *rest


class Gated(Aim):
    """Crawls for as long as the file `gate` exists, so that a test can act on a live run."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 75 and self.gate.exists():
            (self.gate.parent / f"waiting-{os.getpid()}").touch()
            time.sleep(1)
        return super().step(action)


class Unrepeatable(Aim):
    def show(self):
        return super().show() + np.float32(np.random.default_rng().normal(0, 0.01))


class Painted(Aim):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((32, 48, 3), int(128 + 100 * self.target), np.uint8)


class Dot(Aim):
    """Shows the target as the place of a bright column."""

    def __init__(self, shape=(12, 16, 3), dtype="uint8", high=255, vector=False, brightness=1):
        super().__init__()
        self.picture = spaces.Box(0, high, tuple(shape), dtype)
        self.vector = vector
        self.white = brightness * min(high, 255)
        parts = {"a": box([-1], [1]), "camera": self.picture, "z": spaces.Discrete(2)}
        self.observation_space = spaces.Dict(parts) if vector else self.picture

    def show(self):
        frame = np.zeros(self.picture.shape, self.picture.dtype)
        np.moveaxis(frame, frame.shape.index(16), 0)[int(8 + 12 * self.target)] = self.white
        return {"a": super().show(), "camera": frame, "z": 1} if self.vector else frame


class Counter(gym.Env):
    """Observes (episode's id, t) and pays t + 1. Ends by chance, or by its time limit."""

    observation_space = box([0, 0], [1e6, 1e6])
    action_space = box([-1], [1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.id = int(self.np_random.integers(10**6))
        self.t = 0
        return np.float32([self.id, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.id, self.t]), float(self.t), self.t > self.id % 14, False, {}


class Reach(gym.Env):
    """A point moves towards a goal, and is paid -1 until it is near."""

    action_space = box([-1, -1], [1, 1])
    observation_space = spaces.Dict(
        {key: box([-2, -2], [2, 2]) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, style="either"):
        self.style = style

    def compute_reward(self, achieved, desired, info):
        if self.style == "batched":
            return -1.0 * (np.linalg.norm(achieved - desired, axis=1) > [i["near"] for i in info])
        if self.style == "single":
            return -float(np.linalg.norm(achieved - desired) > info["near"])
        if self.style == "object":
            return info["simulator"].reward
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.15)

    def show(self):
        return {"observation": self.at, "achieved_goal": self.at, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self.show(), {}

    def step(self, action):
        self.at = np.clip(self.at + 0.3 * action, -2, 2)
        near = bool(np.linalg.norm(self.at - self.goal) <= 0.15)
        info = {"is_success": near, "near": 0.15, "simulator": self}
        return self.show(), near - 1.0, False, False, info


class DriftingGoal(Reach):
    def step(self, action):
        self.goal = self.goal + np.float32(0.01)
        return super().step(action)


class Echo(Aim):
    """Pays for the target that it showed one step earlier."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.earlier = self.target
        return obs, info

    def pay(self, action):
        miss = float(action[0]) - self.earlier
        self.earlier = self.target
        return -(miss**2)


class Units(gym.Env):
    """Steers a mass to 0. The arguments change its units, but not the task."""

    def __init__(self, reward=1.0, offset=0.0, obs=1.0, shift=0.0, action=1.0):
        self.reward = reward
        self.offset = offset
        self.obs = obs
        self.shift = shift
        self.action = action
        self.observation_space = box([-np.inf], [np.inf])
        self.action_space = box([-action], [action])

    def show(self):
        return np.float32([self.obs * self.x + self.shift])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return self.show(), {}

    def step(self, action):
        self.x += 0.3 * float(action[0]) / self.action
        return self.show(), self.offset - self.reward * abs(self.x), False, False, {}


class OwnClock(Aim):
    """Has no time limit around it, and ends by itself."""

    def __init__(self, length=150, how="truncated"):
        super().__init__()
        self.length = length
        self.how = how

    def reset(self, *, seed=None, options=None):
        self.t = seed if self.how == "fails" else 0
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        self.t += 1
        over = self.t >= self.length
        return obs, reward, over and self.how != "truncated", over and self.how == "truncated", info


def make_aim():
    return gym.wrappers.TimeLimit(Aim(), 10)


def not_an_env():
    return 3


for name, kind in list(globals().items()):
    if isinstance(kind, type) and issubclass(kind, gym.Env):
        gym.register(f"toy/{name}-v0", kind, max_episode_steps=None if kind is Endless else 10)


class Louder(gym.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward
