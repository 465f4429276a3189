"""`hparams.gamma=auto`, which follows from the length of an episode.

Where only playing or reading a log can show that length, the key stays `auto` until its run
starts, so that checking or showing settings never moves a plant.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rltrain.config.schema import Settings

SHORTEST, LONGEST = 100, 500  # episode lengths, beyond which gamma does not change


def for_length(length: int) -> float:
    """Looks a fifth of an episode ahead: from 0.95 to 0.99."""
    return round(1 - 5 / min(max(length, SHORTEST), LONGEST), 4)


def is_open(settings: Settings) -> bool:
    return isinstance(settings.hparams.gamma, str)


def settled(settings: Settings, gamma: float) -> Settings:
    return replace(settings, hparams=replace(settings.hparams, gamma=gamma))


def as_in(stored: Mapping[str, Any], settings: Settings) -> Settings:
    """The settings of a repeated command, with the number that `auto` came to the first time."""
    earlier = stored["hparams"]["gamma"]
    if is_open(settings) and for_length(SHORTEST) <= earlier <= for_length(LONGEST):
        return settled(settings, earlier)
    return settings
