"""What a policy sees and what it does, be it known from an environment or from a log."""

from typing import Any, NamedTuple

from rltrain.config.schema import Env
from rltrain.controllers.history import Frames, History
from rltrain.spaces.actions import Actions
from rltrain.spaces.observations import Observations
from rltrain.spaces.pictures import Picture


class Spaces(NamedTuple):
    observations: Observations
    actions: Actions
    history: Any  # a `History`, or a task's `Loop`
    picture: Picture | None = None  # for an algorithm that sees one

    @classmethod
    def of(
        cls,
        observations: Observations,
        actions: Actions,
        settings: Env,
        picture: Picture | None = None,
    ) -> "Spaces":
        sizes = observations.size, actions.size
        history = (
            Frames(settings.frames - 1, *sizes) if picture else History(settings.history, *sizes)
        )
        return cls(observations, actions, history, picture)
