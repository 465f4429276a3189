"""Vector environments of toys, in each of the forms that simulators have."""

import gymnasium as gym
import numpy as np
import torch
import toy_envs
from gymnasium.vector import SyncVectorEnv, VectorEnv


def synced(num_envs, mode="NextStep", name="Counter"):
    return SyncVectorEnv([lambda: gym.make(f"toy/{name}-v0")] * num_envs, autoreset_mode=mode)


def by_keywords(**keywords):
    return synced(**keywords)


def fixed_size():
    return synced(3)


def ignores_its_size(num_envs):
    return synced(3)


def undeclared(num_envs, mode="SameStep", info="whole", name="Counter"):
    env = synced(num_envs, mode, name)
    env.metadata = {}
    step = env.step
    if info == "none":
        env.step = lambda actions: (*step(actions)[:4], {})
    return env


def resets_all(num_envs):
    env = synced(num_envs, "Disabled")
    reset = env.reset
    env.reset = lambda seed=None, options=None: reset(seed=seed)
    return env


class LikeIsaac(gym.Env):
    """Speaks torch, resets itself, and does not give an episode's last observation."""

    is_open = False

    def __init__(self, num_envs, is_alone=False, name="Counter"):
        if is_alone and LikeIsaac.is_open:
            raise RuntimeError("a simulation context exists already")
        LikeIsaac.is_open = True
        self.inner = synced(num_envs, self.mode, name)
        self.num_envs = num_envs
        self.single_observation_space = gym.spaces.Dict(policy=self.inner.single_observation_space)
        self.single_action_space = self.inner.single_action_space

    mode = "SameStep"

    def reset(self, *, seed=None, options=None):
        return {"policy": torch.tensor(self.inner.reset(seed=seed, options=options)[0])}, {}

    def step(self, actions):
        obs, *rest, _ = self.inner.step(np.float32(actions.tolist()))
        return (
            {"policy": torch.tensor(obs)},
            *map(torch.tensor, rest),
            {"log": {"heat": torch.tensor(2.0)}},
        )

    def close(self):
        LikeIsaac.is_open = False


class LikeManiSkill(LikeIsaac):
    """Waits to be reset, and takes the environments by their indices."""

    mode = "Disabled"

    def step(self, actions):
        self.inner._autoreset_envs[:] = False  # it may be stepped past an episode's end
        return super().step(actions)

    def reset(self, *, seed=None, options=None):
        mask = options and {
            "reset_mask": np.isin(range(self.num_envs), options["env_idx"].tolist())
        }
        return super().reset(seed=seed, options=mask)


class OnGpu(LikeIsaac):
    def reset(self, **options):
        obs, info = super().reset(**options)
        return {"policy": obs["policy"].cuda()}, info

    def step(self, actions):
        obs, *rest = super().step(actions)
        return {"policy": obs["policy"].cuda()}, *rest


class Aims(VectorEnv):
    """Its episodes never end. Environment 2 goes wrong in the given way at its 15th step."""

    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012
    single_observation_space = toy_envs.Aim.observation_space
    single_action_space = toy_envs.Aim.action_space

    def __init__(self, num_envs, fault=None, is_seeded=True):
        self.num_envs = num_envs
        self.fault = fault
        self.is_seeded = is_seeded
        self.steps = 0
        self.np_random = np.random.default_rng(7)

    def show(self):
        self.target = self.np_random.uniform(-0.6, 0.6, (self.num_envs, 1))
        return self.target.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.is_seeded else None)
        return self.show(), {}

    def step(self, actions):
        reward = -np.square(actions - self.target)[:, 0]
        obs = self.show()
        self.steps += 1
        if self.steps == 15 and self.num_envs > 2:
            match self.fault:
                case "observation":
                    obs[2] = np.nan
                case "reward":
                    reward[2] = np.inf
                case "ragged":
                    obs = [*obs[:2], [1, 2], *obs[3:]]
                case "short":
                    reward = reward[1:]
        never = np.zeros(self.num_envs, bool)
        return obs, reward, never, never, {"miss": -reward, "is_success": reward > -9}


class VecEnv:
    """Has the methods by which rltrain knows a VecEnv of Stable-Baselines3."""

    env_method = None
    step_wait = None

    def close(self):
        pass


gym.register("Both-v0", toy_envs.Salary, vector_entry_point=Aims, max_episode_steps=10)
