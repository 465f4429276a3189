"""Stands in for the collector where an algorithm learns from a log alone."""

from typing import Any


class Offline:
    """Nothing is played, so a step only earns an update."""

    skipped, chosen, sigma = 0, None, 0.0
    new_episodes: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.steps, self.largest_reward = 0, 0.0

    def collect(self) -> None:
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
