from pathlib import Path

import pytest
from helpers import FEW_UPDATES, curves, outcome, summary, tiny, train, unbroken

WATCHED = (*FEW_UPDATES, "callbacks=[own_callbacks.Watcher]")


def test_callbacks_see_and_log_and_change_nothing():
    train("run", *WATCHED, "log.every=10")
    logged = curves("run")
    assert logged["own/count"] == [(10 * n, n) for n in range(1, 13)]
    assert logged["own/return"] == logged["train/return"]
    assert logged["own/score"] == logged["eval/return"] and len(logged["own/q"]) == 3
    assert Path("run/columns.txt").read_text() == Path("run/eval.csv").read_text().split()[0]
    assert outcome("run")[:2] == unbroken(*FEW_UPDATES)[:2]


def test_their_state_survives_a_stop_and_an_error_of_their_own(monkeypatch):
    train("run", *WATCHED, stop_at=60)
    monkeypatch.setenv("FAIL_AT", "90")
    with pytest.raises(ZeroDivisionError) as raised:
        train("run", *WATCHED)
    assert "saved as of step 90" in raised.value.__notes__[0]
    monkeypatch.delenv("FAIL_AT")
    assert not train("run", *WATCHED)["warnings"]
    assert outcome("run") == unbroken(*WATCHED)


def test_a_callback_finishes_a_run_which_goes_on_without_it(cli):
    stopper = "callbacks=[{_target_:own_callbacks.Stopper,at:70}]"
    out = cli(*tiny(*FEW_UPDATES, stopper, "out=run")).out
    assert "Finished at step 70, where own_callbacks.Stopper(at=70) stopped it" in out
    assert [step for step, _ in curves("run")["eval/return"]] == [50, 70]
    assert "callbacks= without" in cli("resume", "run", "steps=200").err
    assert cli("resume", "run", "~callbacks").code == 0 and summary("run")["steps"] == 120


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ("callbacks=[own_callbacks.Stepping]", "nothing calls own_callbacks.Stepping.on_step"),
        ("callbacks=[own_callbacks.Diary] eval.episodes=0", "would never call"),
        ("callbacks=[own_callbacks.Stopper]", "missing a required argument: 'at'"),
    ],
)
def test_mistakes_are_named(cli, overrides, says):
    result = cli(*tiny(*overrides.split()))
    assert result.code == 2 and says in result.err
