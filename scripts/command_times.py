"""The commands and the shares of time that scripts/benchmark measures."""

import json
import time
from pathlib import Path
from typing import Any
from unittest import mock

# No setting was tuned on these two.
SMALL = "env=MountainCarContinuous-v0"
LARGE = "env=Humanoid-v5 preset=auto"
SHORT = f"{SMALL} steps=500 eval.episodes=1"
FIT = "inputs=[action_0] outputs=[observation_0]"
RECORD = "record motor:PID env=motor:Motor noise=0.1"
# Each command has a small and a large input. A row may use what an earlier one has written.
COMMANDS = {
    "train": (f"{SMALL} steps=2000 out=small", f"{LARGE} steps=10000 out=large"),
    "resume": ("resume small steps=2100", "resume large steps=10100"),
    "eval": ("eval small episodes=10", "eval large episodes=1000"),
    "export": ("export small to=small.c", "export large to=large.onnx"),
    "sweep": (f"-m {SHORT} seed=0,1 out=few", f"-m {SHORT} seed=range(20) out=many"),
    "report": ("report few", "report many"),
    "search": tuple(f"-m tune=td3 {SHORT} hydra.sweeper.n_trials={n}" for n in (2, 10)),
    "record": (f"{RECORD} episodes=5 to=small.csv", f"{RECORD} episodes=50 to=large.csv"),
    "fit": (f"fit small.csv {FIT} to=fit-small", f"fit large.csv {FIT} to=fit-large"),
    "task": ("env=motor.yaml steps=30", "env=column.yaml"),
}
STEPS = "steps=600 hparams.warmup_steps=200 eval.episodes=0"
PICTURES = "algo=drqv2 env=spot:Spot eval.episodes=0 hparams.warmup_steps=200"
LOGGED = "algo=td3_bc env=motor:Motor steps=400 eval.episodes=0"
# `rltrain.train` gets these, to time a step of each algorithm.
ALGORITHMS = {
    **{
        algo: (f"algo={algo} {SMALL} {STEPS}", f"algo={algo} env=Humanoid-v5 {STEPS}")
        for algo in ("ddpg", "td3", "sac", "xqc", "td7 algo.policy_checkpoints=false")
    },
    "td3_bc": (f"{LOGGED} data.path=small.csv", f"{LOGGED} data.path=large.csv preset=paper"),
    "drqv2": (
        f"{PICTURES} preset=pixels_small env.pixels=32 steps=600",
        f"{PICTURES} env.pixels=84 steps=204",
    ),
}
# HalfCheetah's run is a hundredth of the default one, with the same shares of warm-up and episodes.
EVALUATED = (
    "env=Pendulum-v1",
    "env=dm_control/cartpole-swingup-v0",
    "env=HalfCheetah-v5 steps=10000 hparams.warmup_steps=250",
)
SWEPT = "env=Pendulum-v1 seed=range(20)"


class LoopTimer:
    """A callback that writes down the time from a run's first episode to its last evaluation."""

    start = None

    def on_episode(self, run: Any, episode: dict) -> None:
        self.start = self.start or time.process_time()

    def on_evaluation(self, run: Any, result: dict) -> None:
        (run.folder / "loop.json").write_text(json.dumps(time.process_time() - self.start))


def loop_seconds(sweep: Path) -> float:
    return sum(json.loads(file.read_text()) for file in sweep.glob("*/loop.json"))


def train_timed(arguments: str) -> list[float]:
    """Returns the processor's seconds in the call, its loop and its evaluations.

    The steps a second come last. The imports are not timed.
    """
    import rltrain
    from rltrain.training import loop, session

    seconds = {"interact": 0.0, "evaluate": 0.0}

    def timing(module: Any, name: str) -> Any:
        function = getattr(module, name)

        def timed(*arguments: Any) -> Any:
            start = time.process_time()
            result = function(*arguments)
            seconds[name] += time.process_time() - start
            return result

        return mock.patch.object(module, name, timed)

    processors_clock = mock.patch("time.perf_counter", time.process_time)  # for the run's speed
    with timing(session, "interact"), timing(loop, "evaluate"), processors_clock:
        start = time.process_time()
        summary = rltrain.train(arguments, quiet=True)
        whole = time.process_time() - start
    return [whole, *seconds.values(), summary["steps_per_second"]]


def evaluate_timed(arguments: str) -> list[float]:
    """Returns the processor's seconds in `rltrain.evaluate`, without the imports."""
    import rltrain.evaluation.command

    _, run, *overrides = arguments.split()
    evaluate = rltrain.evaluate
    start = time.process_time()
    evaluate(run, overrides)
    return [time.process_time() - start]
