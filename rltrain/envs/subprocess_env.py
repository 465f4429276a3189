"""Steps one Gymnasium environment in a child process."""

import sys
from collections.abc import Callable
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

from rltrain.config.schema import Env
from rltrain.envs.simulator import Simulator
from rltrain.envs.sync import LocalEnv
from rltrain.support.errors import RunFailed
from rltrain.support.processes import Child, ChildDied, ChildRaised
from rltrain.support.signals import waiting


class SubprocessEnv:
    """An environment in a child process. The next request replaces a child that has died."""

    def __init__(self, settings: Env, training: bool, seed: int, spec: EnvSpec) -> None:
        # Only this process may know the id or the class, so a spawned child gets the spec by value.
        by_value: Any = CloudpickleWrapper
        self.arguments = (settings, training, seed, by_value(lambda: spec))
        self.raw: Any = None
        self.wrappers_have_mattered = False
        self._start()

    def _start(self) -> None:
        # A fork cannot use CUDA once its parent has, so the child is then a new interpreter.
        torch = sys.modules.get("torch")
        may_fork = not (torch and torch.cuda.is_initialized())
        self.child = Child(_ChildsEnv, *self.arguments, fork=may_fork, ignores_signals=True)

    def wrappers_matter(self) -> bool:
        return self.wrappers_have_mattered

    def request(self, method: str, argument: Any) -> None:
        if self.child.pipe.closed:
            self._start()
        self.child.request("play", method, argument)

    def answer(self) -> Any:
        with waiting:
            try:
                result, self.raw, wrappers_matter = self.child.answer()
            except ChildRaised as error:
                raise RunFailed(f"your code raised:\n{error}") from None
            except ChildDied as death:
                self.close()
                raise RunFailed(
                    f"its process died with exit code {death.code}. To see why, repeat the command "
                    "with env.subprocess=false."
                ) from None
        self.wrappers_have_mattered |= wrappers_matter
        return result

    def close(self) -> None:
        self.child.close()


class _ChildsEnv:
    """The child's end of a `SubprocessEnv`."""

    def __init__(
        self, settings: Env, training: bool, seed: int, spec: Callable[[], EnvSpec]
    ) -> None:
        self.build = lambda: LocalEnv(Simulator(settings, training, seed, spec()))
        self.training = training
        self.env: LocalEnv | None = None

    def play(self, method: str, argument: Any) -> tuple[Any, Any, bool]:
        if self.env is None:  # The first request builds it, so that a failure is that one's answer.
            self.env = self.build()
        result = getattr(self.env, method)(argument)
        raw = None if self.training else self.env.raw  # Only a baseline needs the raw observation.
        return result, raw, self.env.wrappers_matter()

    def close(self) -> None:
        if self.env:
            self.env.close()
