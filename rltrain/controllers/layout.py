"""What a policy sees and what it does, be it known from an environment or from a log."""

from typing import Any, NamedTuple

import numpy as np

from rltrain.config.schema import Env
from rltrain.controllers.history import Frames, History, Privileged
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
        """The policy's, which lack what env.critic_only names."""
        if settings.critic_only:
            observations = observations.without(settings.critic_only)
        sizes = observations.size, actions.size
        history = (
            Frames(settings.frames - 1, *sizes) if picture else History(settings.history, *sizes)
        )
        return cls(observations, actions, history, picture)

    def for_training(self, whole: Observations) -> "Spaces":
        """With the rest of the plant's `whole` observation, which only the critics see."""
        if whole.size == self.observations.size:
            return self
        shown: Any = whole.places_of(self.observations)
        private = np.setdiff1d(np.arange(whole.size), shown)
        return self._replace(history=Privileged(self.history, shown, private))
