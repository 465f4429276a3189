from unittest import mock

import numpy as np
import pytest
from helpers import checkpoint, curves, train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from rltrain.runs.sinks import Sink, Sinks
from rltrain.training import build


def test_hyperparameters_are_in_the_runs_own_events():
    train("run", "hparams.gamma=0.7")
    (content,) = EventAccumulator("run").Reload().PluginTagToContent("hparams").values()
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["hparams.gamma"].number_value
        == 0.7
    )


def test_tensorboard_gets_interval_means():
    train("fine", "log.every=10")
    train("coarse", "log.every=40")
    fine = curves("fine")
    coarse = curves("coarse")
    tags = "loss/critic loss/actor train/return eval/return q/mean q/bias actor/saturation"
    assert {*tags.split(), "time/steps_per_second"} <= fine.keys()
    for tag in ("loss/critic", "loss/actor", "train/return", "info/miss"):
        mean = np.mean([value for _, value in fine[tag][-4:]])
        assert coarse[tag][-1] == (120, pytest.approx(mean, rel=1e-4))


def test_another_sink_gets_what_tensorboard_gets_also_if_it_joins_on_a_resume(monkeypatch):
    train("run", stop_at=60)
    other = mock.Mock(Sink, **{"state_dict.return_value": {"id": 7}})
    monkeypatch.setattr(build, "Sinks", lambda sinks: Sinks(sinks | {"other": other}))
    train("run")
    assert other.open.call_args.args[0] == 60 and checkpoint("run")["sinks"]["other"] == {"id": 7}
    steps = [call.args[0] for call in other.scalars.call_args_list if "q/mean" in call.args[1]]
    assert steps == [step for step, _ in curves("run")["q/mean"] if step > 60] == [75, 100, 120]
