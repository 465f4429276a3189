"""Plays one Gymnasium environment in a process of its own.

Plays one Gymnasium environment, in this process.
"""

import multiprocessing
import os
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

from rltrain.config.schema import Env
from rltrain.envs.info import plain, success
from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import as_reward, before_self_reset
from rltrain.support import processes
from rltrain.support.errors import RltrainError, RunFailed
from rltrain.support.signals import STOPPING, waiting


class Result(NamedTuple):
    """Of a step."""

    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    info: dict[str, Any]


class LocalEnv:
    """It takes a request and then answers it, as one in another process does."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.env, self.boundary = simulator, simulator.env, simulator.boundary
        self.raw: Any = None
        self.wrappers_matter, self.close = simulator.wrappers_matter, simulator.close

    def request(self, method: str, argument: Any) -> None:
        self.method, self.argument = method, argument

    def answer(self) -> Any:
        return getattr(self, self.method)(self.argument)

    def reset(self, seed: int) -> np.ndarray:
        self.succeeded: bool | None = None
        self.has_stepped = False
        self.boundary.seed(seed)
        return self.boundary.call(self._reset, seed)

    def _reset(self, seed: int) -> np.ndarray:
        self.raw = self.env.reset(seed=seed)[0]
        return self.simulator.observations.flatten(self.raw)

    def step(self, action: np.ndarray) -> Result:
        """The process's modes are checked at an episode's first step and at its last."""
        call = self.boundary.call_again if self.has_stepped else self.boundary.call
        result, self.has_stepped = call(self._step, action), True
        if (result.terminated or result.truncated) and not self.boundary.own:
            self.boundary.restore_modes()
        return result

    def _step(self, action: np.ndarray) -> Result:
        simulator = self.simulator
        self.raw, reward, terminated, truncated, info = self.env.step(
            simulator.actions.shaped(action)
        )
        if info and (terminated or truncated):  # a wrapper may have reset it
            self.raw, info = before_self_reset(self.raw, info)
        obs = simulator.observations.flatten(self.raw)
        if not (self.succeeded and simulator.settings.success == "any"):
            self.succeeded = success(info) if info else None
        ending = bool(terminated), bool(truncated)
        return Result(obs, as_reward(reward), *ending, self.succeeded, plain(info) if info else {})


class SubprocessEnv:
    """Its process holds nothing that the run needs, so it can be replaced when it dies."""

    def __init__(self, settings: Env, training: bool, seed: int, spec: EnvSpec) -> None:
        # Only this process may know the id or the class, so a spawned one gets the spec by value.
        parcel: Any = CloudpickleWrapper
        self.order = settings, training, seed, parcel(lambda: spec)
        self.raw: Any = None
        self.has_seen_a_change = False
        self._start()

    def wrappers_matter(self) -> bool:
        return self.has_seen_a_change

    def _start(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        # It is no daemon, since a daemon may not start processes of its own.
        self.process = multiprocessing.Process(target=_serve, args=(theirs, *self.order))
        self.process.start()
        theirs.close()
        self.is_busy = False

    def request(self, method: str, argument: Any) -> None:
        if self.pipe.closed:
            self._start()
        self.is_busy = True
        with suppress(OSError):  # it has died, which the answer will say
            self.pipe.send((method, argument))

    def answer(self) -> Any:
        with waiting:
            try:
                # Not recv() alone: a child of the simulator may keep the pipe open.
                while not self.pipe.poll(0.5):
                    if not self.process.is_alive():
                        raise EOFError
                result, self.raw, wrappers_matter = self.pipe.recv()
            except (EOFError, OSError):
                self.close()
                raise RunFailed(
                    f"its process died with exit code {self.process.exitcode}. To see why, repeat "
                    "the command with env.subprocess=false."
                ) from None
            self.is_busy = False
            self.has_seen_a_change |= wrappers_matter
            if isinstance(result, RltrainError):
                raise result
            return result

    def close(self) -> None:
        if self.pipe.closed:
            return
        if not self.is_busy or self.pipe.poll(0.5):  # otherwise it hangs
            self.request("close", None)
            self.process.join(processes.CLOSING_SECONDS)
        assert self.process.pid
        processes.kill_group(self.process.pid)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(pipe: Connection, settings: Env, training: bool, seed: int, spec: Any) -> None:
    # In a group of its own, it outlasts a Ctrl-C and can be ended with all that it has started.
    os.setpgrp()
    for number in STOPPING:  # a scheduler signals every process, but the trainer decides
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still print to the terminal
    processes.leave_with(os.getppid(), lambda: processes.kill_group(os.getpid()))
    env = None
    with suppress(EOFError, OSError):
        while (request := pipe.recv())[0] != "close":
            try:
                env = env or LocalEnv(Simulator(settings, training, seed, spec()))
                result = getattr(env, request[0])(request[1])
            except RltrainError as error:
                result = error
            except Exception:  # as text, since an exception may not survive pickling
                result = RunFailed(f"your code raised:\n{traceback.format_exc().rstrip()}")
            raw = env.raw if env and not training else None  # only a baseline needs it
            pipe.send((result, raw, bool(env and env.wrappers_matter())))
    if env:
        env.close()
