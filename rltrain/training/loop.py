"""The interaction loop. It knows no algorithm."""

from collections.abc import Callable

from rltrain.support.errors import RunFailed
from rltrain.training import checkpoint, judging, timetable
from rltrain.training.run import Run


def interact(run: Run, interrupted: Callable[[], bool]) -> bool:
    """Trains until the run is done (True) or interrupted (False), and saves it either way.

    What is due follows from the run's state alone, so a resumed run goes on where it stopped.
    """
    settings, collector, learner, schedule = run.settings, run.collector, run.learner, run.schedule
    while not interrupted():
        if run.baseline and not run.baseline.returns:
            judging.score_baseline(run, interrupted)
        elif schedule.owed and run.can_update():
            learner.update(schedule.progress(run.steps, settings.steps), collector.sigma)
            schedule.owed -= 1
        elif timetable.is_quiet(run):
            run.step()
        elif timetable.is_due(run, "log", settings.log.every):
            run.write_metrics()
        elif timetable.needs_saving(run):  # before evaluation, which runs the user's code
            checkpoint.save(run)
        elif timetable.needs_evaluating(run):
            judging.evaluate(run, interrupted)
        elif run.is_over():
            _finish(run)
            return True
        else:
            timetable.note_next_task(run)
            run.step()
    checkpoint.save(run)
    return False


def _finish(run: Run) -> None:
    checkpoint.save(run)
    if not run.learner.updates and run.steps >= run.settings.steps:
        raise RunFailed(
            "the run has made no updates, so its policy is untrained. Resume it with steps= "
            f"above {run.schedule.first_update()}."
        )
