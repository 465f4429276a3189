"""Callbacks as a researcher would write them."""

import os
from collections import deque

import numpy as np
import torch


class Watcher:
    """It keeps state of several kinds, and is careless with the global generators and modes."""

    def __init__(self):
        self.count = 0
        self.recent = deque(maxlen=3)

    def on_episode(self, run, episode):
        if run.steps == int(os.environ.get("FAIL_AT", -1)):
            raise ZeroDivisionError("a mistake in the callback")
        self.count += 1
        self.recent.append(np.float64(episode["return"]))
        run.log("own/count", self.count)
        run.log("own/recent", np.mean(self.recent))
        run.log("own/return", episode["return"])
        run.log("own/miss", episode["info"]["miss"] + np.random.normal())
        torch.set_grad_enabled(False)

    def on_evaluation(self, run, result):
        run.log("own/score", result["return_mean"])
        zero = torch.zeros(1, 1)
        run.log("own/q", run.agent.critics(run.agent.normalizer(zero), zero).mean())
        (run.folder / "columns.txt").write_text(",".join(result))


class Stopper:
    def __init__(self, at):
        self.at = at

    def on_episode(self, run, episode):
        if run.steps >= self.at:
            run.stop()


class Diary:
    def on_evaluation(self, run, result):
        (run.folder / "diary.txt").write_text(str(os.getppid()))


class Stepping:
    def on_step(self):
        pass
