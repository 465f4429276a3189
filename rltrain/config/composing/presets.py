"""Which settings a run starts from when the user has chosen no preset."""

import re
from typing import NamedTuple

from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.task import is_task_file

STEPS = {"auto": 100_000, "task": 100_000}  # by the preset
STEPS_OTHERWISE = 1_000_000
TASK_COPIES, TASK_STEPS = 16, 400_000  # where rltrain simulates the plant, steps are cheap
MUJOCO = re.compile(
    r"(.*:)?(Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|InvertedDoublePendulum"
    r"|InvertedPendulum|Pusher|Reacher|Swimmer|Walker2d)-v\d+"
)


class Default(NamedTuple):
    option: str  # of the group `preset`. "default" is the one that changes nothing
    description: str  # for the run's first lines


def default_for(algo: str | None, env: str, has_own_file: bool, has_shipped_file: bool) -> Default:
    algorithm = ALGORITHMS.get(algo or "td3", ALGORITHMS["td3"])
    if algorithm.unrolls or (algorithm.has_own_size and not is_task_file(env)):
        return Default("default", f"none, since algo={algo} has its own settings")
    if is_task_file(env):
        return Default("task", "task, the default for a task file")
    # The shipped files are tuned for playing with vector observations, not for a log or pictures.
    is_tuned = has_shipped_file and not (algorithm.offline or algorithm.sees_pictures)
    if has_own_file or is_tuned:
        return Default(
            "default", f"none, since env/{env}.yaml has the settings for this environment"
        )
    paper = "paper" if has_shipped_file else "default"
    if algorithm.sees_pictures:
        return Default(paper, "paper, the default for pictures; preset=pixels_small suits a CPU")
    if MUJOCO.fullmatch(env) and not has_shipped_file:
        return Default(paper, "paper, the default for MuJoCo tasks; preset=auto learns sooner")
    return Default("auto", "auto, the default; preset=paper gives the authors' settings")
