"""What a simulator's failure does: `env.on_error`."""

from collections.abc import Callable

from rltrain.support.errors import RltrainError, is_closed_output
from rltrain.support.signals import is_from_simulator

MOST_IN_A_ROW = 20
LONG_EPISODE = 1_000  # steps; so long a stretch shows that the simulator works


class Failures:
    def __init__(self, on_error: str, warn: Callable[[str], None]) -> None:
        self.skips, self.warn = on_error == "skip_episode", warn
        self.count = self.in_a_row = 0

    def excuse(self, error: Exception, length: int) -> None:
        """Raises the error again, unless the episode of that length so far may be skipped."""
        if not self.skips or not is_from_simulator(error) or self.in_a_row >= MOST_IN_A_ROW:
            raise error
        if is_closed_output(error):  # it prints into the void from now on
            return
        self.in_a_row = 1 if length >= LONG_EPISODE else self.in_a_row + 1
        if self.in_a_row >= MOST_IN_A_ROW:
            error.add_note(f"rltrain: {self.in_a_row} episodes in a row failed. Mend the cause.")
            raise error
        self.count += 1
        if self.count == 1:
            cause = str(error) if isinstance(error, RltrainError) else repr(error)
            self.warn(f"An episode failed and is skipped; later ones are only counted: {cause}")

    def episode_ended(self) -> None:
        self.in_a_row = 0
