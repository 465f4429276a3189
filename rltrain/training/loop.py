"""The interaction loop. It knows no algorithm."""

from collections.abc import Callable

from rltrain.training.run import Run


def interact(run: Run, interrupted: Callable[[], bool]) -> bool:
    """Trains until the run is done (True) or interrupted (False), and saves it either way.

    What is due follows from the run's state alone, so a resumed run goes on where it stopped.
    """
    settings, collector, learner, schedule = run.settings, run.collector, run.learner, run.schedule
    while not interrupted():
        if run.baseline and not run.baseline.returns:
            run.score_baseline(interrupted)
        elif schedule.owed and run.can_update():
            learner.update(schedule.progress(run.steps, settings.steps), collector.sigma)
            schedule.owed -= 1
        elif run.is_quiet():
            run.step()
        elif run.is_due("log", settings.log.every):
            run.write_metrics()
        elif run.needs_saving():  # before evaluation, which runs the user's code
            run.save()
        elif run.needs_evaluating():
            run.evaluate(interrupted)
        elif run.is_over():
            run.finish()
            return True
        else:
            run.note_next_task()
            run.step()
    run.save()
    return False
