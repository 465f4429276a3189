"""Which settings a run starts from when the user has chosen no preset."""

import re
from typing import NamedTuple

from rltrain.config.algorithms import ALGORITHMS

STEPS_WITH_AUTO, STEPS_OTHERWISE = 100_000, 1_000_000
MUJOCO = re.compile(
    r"(.*:)?(Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|InvertedDoublePendulum"
    r"|InvertedPendulum|Pusher|Reacher|Swimmer|Walker2d)-v\d+"
)


class Default(NamedTuple):
    option: str  # of the group `preset`. "default" is the one that changes nothing
    description: str  # for the run's first lines


def default_for(algo: str | None, env: str, has_own_file: bool, has_shipped_file: bool) -> Default:
    algorithm = ALGORITHMS.get(algo or "td3", ALGORITHMS["td3"])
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
