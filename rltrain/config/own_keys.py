"""The user's own keys at the top level, as in `+tag=new` or `+lr=1e-4 'hparams.actor_lr=${lr}'`.

The settings hold them in the section `own`, so a stored run's keys never meet those of a later
rltrain.
"""

import re
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from omegaconf import DictConfig

from rltrain.config.parse import OTHERS_NAMES, hint_for_key, keys
from rltrain.config.schema import Settings
from rltrain.support.errors import BadInput

RESERVED = ("hydra", *(field.name for field in fields(Settings)))
# Settings have these names too, but anyone who uses them at the top level means a label.
LABELS = ("name", "id", "label", "notes")


def is_own(key: str) -> bool:
    return key.partition(".")[0] not in RESERVED


def gathered(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values with the user's own keys moved into their section."""
    own = {key: value for key, value in values.items() if is_own(key)}
    rest = {key: value for key, value in values.items() if key not in own}
    section = rest.get("own", {})
    return rest | {"own": section | own if isinstance(section, dict) else section}


def refuse_lookalikes(config: DictConfig) -> None:
    """Refuses an own key that reads like a setting, unless a ${...} hands its value on."""
    known = dict(keys(Settings))
    names = {*OTHERS_NAMES, *(key.rpartition(".")[2] for key in known)}.difference(LABELS)
    for key in filter(is_own, map(str, config)):
        is_lookalike = key in names or get_close_matches(key.lower(), RESERVED, cutoff=0.85)
        is_used = re.search(rf"\$\{{([^}}]*[:,])?[. ]*{re.escape(key)}\b", str(config))
        if is_lookalike and not is_used:
            raise BadInput(
                f"Unknown key {key}, and no ${{{key}}} uses it. {hint_for_key(key, known)} "
                "If it is only a label, give it another name."
            )
