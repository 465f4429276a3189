"""The other trainers, set up for scripts/benchmark."""

import time
from typing import Any

import gymnasium
import numpy as np
from probe_envs import Timed, TimedPendulums, pendulum_score

BATCH, GOOD = 256, -175


def train_rltools(name: str, width: int, warmup: int, steps: int) -> None:
    from rltools import TD3

    def make() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(gymnasium.make(name), -1, 1)
        env.reset(seed=0)
        return Timed(env)

    sizes = {f"{net}_HIDDEN_DIM": width for net in ("ACTOR", "CRITIC")}
    sizes |= {f"{net}_BATCH_SIZE": BATCH for net in ("ACTOR", "CRITIC")}
    options = {"N_WARMUP_STEPS": warmup, "STEP_LIMIT": steps, "OPTIMIZER_ALPHA": 3e-4}
    trainer = TD3(
        make,
        enable_evaluation=False,
        interface_name=f"benchmark_{width}_{steps}",
        **sizes,
        **options,
    )
    state = trainer.State(0)
    while not state.step():
        pass


def like_rltrain(library: str, algo: str, name: str, copies: int, width: int, warmup: int) -> Any:
    """A model of Stable-Baselines3 or SBX, with the TD3 author's settings."""
    env = _pendulums(copies) if copies > 1 else Timed(gymnasium.make(name))
    options = {"learning_rate": 3e-4, "learning_starts": warmup * copies, "batch_size": BATCH}
    options |= {
        "gradient_steps": 2 if copies > 1 else 1,
        "policy_kwargs": {"net_arch": [width] * 2},
    }
    if algo == "TD3":
        options["action_noise"] = _noise(env)
    return getattr(__import__(library), algo)("MlpPolicy", env, **options)


def zoo_until_good(copies: int, seed: int) -> list[float]:
    """RL Zoo's TD3 for Pendulum, stopped at its first good score. Scoring is not timed.

    The Zoo has no settings for a batch, so that gets rltrain's four updates for each step of all.
    """
    from stable_baselines3 import TD3

    env = _pendulums(copies) if copies > 1 else gymnasium.make("Pendulum-v1")
    options = {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "seed": seed}
    options |= {"gradient_steps": 4 if copies > 1 else 1, "action_noise": _noise(env)}
    model, seconds, score = TD3("MlpPolicy", env, **options), 0.0, -np.inf
    while score < GOOD and model.num_timesteps < (1e6 if copies > 1 else 20_000):
        start = time.process_time()
        model.learn(100 * copies if copies > 1 else 500, reset_num_timesteps=False)
        seconds += time.process_time() - start
        score = pendulum_score(lambda obs: model.predict(obs, deterministic=True)[0])
    return [seconds, score, model.num_timesteps]


def _noise(env: Any) -> Any:
    from stable_baselines3.common.noise import NormalActionNoise

    return NormalActionNoise(np.zeros(env.action_space.shape), np.full(env.action_space.shape, 0.1))


def _pendulums(copies: int) -> Any:
    """The same NumPy batch, as a VecEnv."""
    from stable_baselines3.common.vec_env import VecEnv

    class Pendulums(VecEnv):
        def __init__(self) -> None:
            self.batch = batch = TimedPendulums(copies)
            super().__init__(copies, batch.single_observation_space, batch.single_action_space)

        def reset(self) -> np.ndarray:
            return self.batch.reset(seed=self._seeds[0])[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            obs, reward, _, truncated, info = self.batch.step(self.actions)
            if not info:
                return obs, reward, truncated, [{} for _ in obs]
            ends = [
                {"terminal_observation": x, "TimeLimit.truncated": True} for x in info["final_obs"]
            ]
            return obs, reward, truncated, ends

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * copies

        close = set_attr = env_method = env_is_wrapped = get_attr

    return Pendulums()
