"""A reader can follow one step and one update of the README's first command in a few files."""

import sys
from collections import defaultdict
from pathlib import Path

import rltrain
from rltrain.training.run import Run

MOST_FILES = 22
PACKAGE = Path(rltrain.__file__).parent
# Two steps cover both of TD3's phases. These lie after warm-up, and inside an episode.
FIRST_STEPS = range(1050, 1060, 2)


def test_a_step_and_an_update_call_functions_in_few_files(cli, monkeypatch):
    step = Run.step
    called = defaultdict(set)

    def watched(run):
        if run.steps in FIRST_STEPS:
            files = called[run.steps]
            files.add(sys._getframe(1).f_code.co_filename)  # The loop itself counts too.
            sys.setprofile(lambda frame, event, _: note(files, frame, event))
        elif run.steps == FIRST_STEPS.stop:
            sys.setprofile(None)
        step(run)

    def note(files, frame, event):
        if event == "call" and Path(frame.f_code.co_filename).is_relative_to(PACKAGE):
            files.add(frame.f_code.co_filename)

    monkeypatch.setattr(Run, "step", watched)
    sizes = ("steps=1070", "hparams.warmup_steps=750", "eval.episodes=1")
    assert cli("algo=td3", "env=Pendulum-v1", *sizes, "device=cpu").code == 0
    # The display falls due by the clock, so some of the steps may have refreshed it.
    fewest = min(called.values(), key=len)
    assert str(PACKAGE / "training/learner.py") in fewest
    assert len(fewest) <= MOST_FILES, sorted(fewest)
