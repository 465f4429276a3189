"""The base of the parts whose whole state is a few plain attributes."""

import copy
from typing import Any, ClassVar


class Stateful:
    """A checkpoint holds each attribute in `SAVED` under its own name.

    Those names are a stored format, so renaming one needs a migration in runs/migrations.py.
    """

    SAVED: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.SAVED:
            # A loaded tensor maps the checkpoint's file, which the next save replaces.
            setattr(self, name, copy.deepcopy(state[name]))
