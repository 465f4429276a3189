"""Says when a run's three chores are due: logging, saving a checkpoint, and evaluating.

A chore is due whenever the run has passed a multiple of the chore's interval, and once more at the
end of the run. An interval of 0 leaves only that last time.
"""

from rltrain.config.schema import Settings

# A run is also saved after this many seconds, since a slow simulator may take hours to make
# `checkpoint.every` steps.
LONGEST_UNSAVED = 600


class Timetable:
    """Remembers when each chore was last done. `is_over` is whether the run has reached its end."""

    def __init__(self, settings: Settings, evaluates: bool, first_evaluation: int = 0) -> None:
        """Before step `first_evaluation`, the policy may not play without training's limits."""
        self.first_evaluation = first_evaluation
        self.last_step = settings.steps
        self.intervals = {"log": settings.log.every, "checkpoint": settings.checkpoint.every}
        if evaluates:
            self.intervals["evaluation"] = settings.eval.every
        self.done_at = {"log": 0, "evaluation": 0, "checkpoint": 0}
        self.next_due = 0  # No chore falls due before this step, unless `save_by` passes.
        self.save_by = 0.0  # A checkpoint is due once the run's clock shows more seconds than this.

    def is_log_due(self, steps: int, is_over: bool) -> bool:
        return self._is_due("log", steps, is_over)

    def is_checkpoint_due(self, steps: int, is_over: bool, seconds: float) -> bool:
        if self.intervals["checkpoint"] and seconds > self.save_by:
            return steps > self.done_at["checkpoint"]
        return self._is_due("checkpoint", steps, is_over)

    def is_evaluation_due(self, steps: int, is_over: bool, steps_at_stake: int) -> bool:
        """`steps_at_stake` is the age of the training episode that evaluating would cut short."""
        if "evaluation" not in self.intervals or not self._is_due("evaluation", steps, is_over):
            return False
        if steps < self.first_evaluation and not is_over:
            return False
        if is_over or not steps_at_stake:
            return True
        # An episode that spans a whole interval is waited for, or none would ever be played out.
        return steps_at_stake < steps - max(self.done_at["evaluation"], 0)

    def _is_due(self, chore: str, steps: int, is_over: bool) -> bool:
        last = self.done_at[chore]
        every = self.intervals[chore]
        has_passed_multiple = every > 0 and steps // every > last // every
        return steps > last and (is_over or has_passed_multiple)

    def look_ahead(self) -> None:
        """Finds the step at which the next chore falls due."""
        self.next_due = self.last_step
        for chore, every in self.intervals.items():
            if every:
                next_multiple = (self.done_at[chore] // every + 1) * every
                self.next_due = min(self.next_due, next_multiple)

    def note_saved(self, seconds: float) -> None:
        """Notes that the folder is up to date when the run's clock shows `seconds`."""
        self.save_by = seconds + LONGEST_UNSAVED
