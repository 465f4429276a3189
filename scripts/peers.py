"""The other trainers, set up for scripts/benchmark."""

import subprocess
import time
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from probe_envs import Timed, TimedPendulums, pendulum_score

BATCH = 256  # the batch size of rltrain's preset=paper
GOOD = -175  # the score on Pendulum at which a peer is stopped


def is_installed(package: str, python: str) -> bool:
    """Asks that interpreter, since the peers may have a virtual environment of their own."""
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", code]).returncode == 0


def train_rltools(name: str, width: int, warmup: int, steps: int) -> None:
    from rltools import TD3

    def make() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(gymnasium.make(name), -1, 1)
        env.reset(seed=0)
        return Timed(env)

    trainer = TD3(
        make,
        enable_evaluation=False,
        interface_name=f"benchmark_{width}_{steps}",
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ACTOR_BATCH_SIZE=BATCH,
        CRITIC_BATCH_SIZE=BATCH,
        N_WARMUP_STEPS=warmup,
        STEP_LIMIT=steps,
        OPTIMIZER_ALPHA=3e-4,
    )
    state = trainer.State(0)
    while not state.step():
        pass


def like_rltrain(library: str, algo: str, name: str, num_envs: int, width: int, warmup: int) -> Any:
    """Returns a model of Stable-Baselines3 or SBX, with the TD3 author's settings."""
    env = _pendulums(num_envs) if num_envs > 1 else Timed(gymnasium.make(name))
    options = {
        "learning_rate": 3e-4,
        "learning_starts": warmup * num_envs,
        "batch_size": BATCH,
        "gradient_steps": 2 if num_envs > 1 else 1,
        "policy_kwargs": {"net_arch": [width] * 2},
    }
    if algo == "TD3":
        options["action_noise"] = _noise(env)
    return getattr(import_module(library), algo)("MlpPolicy", env, **options)


def zoo_until_good(num_envs: int, seed: int) -> list[float]:
    """Trains RL Zoo's TD3 for Pendulum up to its first good score. Scoring is not timed.

    The Zoo has no settings for a vector environment, which gets rltrain's four updates a step.
    """
    from stable_baselines3 import TD3

    env = _pendulums(num_envs) if num_envs > 1 else gymnasium.make("Pendulum-v1")
    model = TD3(
        "MlpPolicy",
        env,
        gamma=0.98,
        buffer_size=200_000,
        learning_starts=10_000,
        seed=seed,
        gradient_steps=4 if num_envs > 1 else 1,
        action_noise=_noise(env),
    )
    seconds = 0.0
    score = -np.inf
    while score < GOOD and model.num_timesteps < (1e6 if num_envs > 1 else 20_000):
        start = time.process_time()
        model.learn(100 * num_envs if num_envs > 1 else 500, reset_num_timesteps=False)
        seconds += time.process_time() - start
        score = pendulum_score(lambda obs: model.predict(obs, deterministic=True)[0])
    return [seconds, score, model.num_timesteps]


def _noise(env: Any) -> Any:
    from stable_baselines3.common.noise import NormalActionNoise

    return NormalActionNoise(np.zeros(env.action_space.shape), np.full(env.action_space.shape, 0.1))


def _pendulums(num_envs: int) -> Any:
    """Returns rltrain's NumPy pendulums as a VecEnv."""
    from stable_baselines3.common.vec_env import VecEnv

    class Pendulums(VecEnv):
        def __init__(self) -> None:
            batch = TimedPendulums(num_envs)
            self.batch = batch
            super().__init__(num_envs, batch.single_observation_space, batch.single_action_space)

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
            return [None] * num_envs

        # VecEnv demands these methods, but training needs nothing from them.
        close = get_attr
        set_attr = get_attr
        env_method = get_attr
        env_is_wrapped = get_attr

    return Pendulums()
