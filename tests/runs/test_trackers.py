"""The real libraries: W&B offline, and MLflow on a local store or a loopback port."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    checkpoint,
    curves,
    is_gone,
    outcome,
    start,
    summary,
    tiny,
    toy,
    train,
    wait_for,
)

from rltrain.runs import trackers
from rltrain.support import processes

pytestmark = pytest.mark.skipif(
    not (find_spec("wandb") and find_spec("mlflow")), reason="needs the wandb and mlflow extras"
)
NOTE = "it's a try, with β=1 (second)"


@pytest.fixture(autouse=True)
def _nothing_leaves_this_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB", "MLFLOW"))]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(trackers, "PATIENCE", 200)  # a busy machine is no fault


def in_another_process(code):
    """The libraries set up logging and threads, which the other tests should not inherit."""
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(result.stdout.splitlines()[-1])


def test_a_resumed_run_goes_on_as_one_run_in_both_trackers(cli):
    train("run", "log.to=[wandb,mlflow]", stop_at=60)
    result = cli("resume", "run", "hparams.tau=0.5", f"log.notes={NOTE}")
    assert result.code == 0 and not result.err
    points = [list(point) for point in curves("run")["loss/critic"]]
    status, params, tags, history = in_another_process("""if True:
        import json, mlflow
        client = mlflow.MlflowClient()
        (run,) = client.search_runs([client.get_experiment_by_name("rltrain").experiment_id])
        losses = client.get_metric_history(run.info.run_id, "loss/critic")
        history = [[point.step, point.value] for point in losses]
        print(json.dumps([run.info.status, run.data.params, run.data.tags, sorted(history)]))""")
    assert status == "FINISHED" and history == [pytest.approx(point) for point in points]
    assert (params["hparams.tau"], tags["now.hparams.tau"]) == ("0.005", "0.5")
    assert (tags["mlflow.note.content"], tags["summary.steps"]) == (NOTE, "120")

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [
        f"run-{checkpoint('run')['sinks']['wandb']['id']}.wandb"
    ] * 2
    for text in (NOTE, "hparams.tau", "loss/critic", "best_eval_return"):
        assert text.encode() in files[1].read_bytes()


def wandb_records(file):
    """An offline run's points and exit code. Its file is a LevelDB log: blocks of fragments."""
    data = file.read_bytes()
    place = 7
    joined = b""
    records = []
    while place < len(data):
        room = -place % 2**15
        if room < 7:
            place += room
        _, length, kind = struct.unpack_from("<IHB", data, place)
        joined += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            records.append(joined.hex())
            joined = b""
    Path("records.json").write_text(json.dumps(records))
    return in_another_process("""if True:
        import json
        from wandb.proto.wandb_internal_pb2 import Record
        records = [Record.FromString(bytes.fromhex(r)) for r in json.load(open("records.json"))]
        items = lambda row: {i.key or i.nested_key[0]: json.loads(i.value_json) for i in row.item}
        points = [items(r.history) for r in records if r.HasField("history")]
        (code,) = [r.exit.exit_code for r in records if r.HasField("exit")]
        print(json.dumps([points, code]))""")


def test_wandb_gets_all_of_a_run_when_a_scheduler_signals_every_process(tmp_path):
    (tmp_path / "gate").touch()
    gated = (toy("Gated"), f"env.kwargs.gate={tmp_path / 'gate'}")
    process = start(*tiny(*gated, "steps=1000", "log.to=[wandb]", "out=run"))
    wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
    wait_for(lambda: "saved locally" in Path("run/wandb.log").read_text(), process)
    family = processes.descendants(process.pid)
    assert "wandb-core" in {member.name() for member in family}
    for member in (*family, process):
        member.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 143 and "Warning" not in output, output
    wait_for(lambda: all(is_gone(member.pid) for member in family))

    file = max(Path("run/wandb").glob("offline-run-*/*.wandb"))
    points, code = wandb_records(file)
    losses = [(point["step"], point["loss/critic"]) for point in points if "loss/critic" in point]
    assert losses == [pytest.approx(point) for point in curves("run")["loss/critic"]]
    assert code == 255 and b"best_eval_return" in file.read_bytes()


def test_mlflow_follows_an_experiments_id_and_goes_around_a_deleted_one():
    places, stage = in_another_process("""if True:
        import json, os, mlflow
        from rltrain.runs.mlflow import Client
        store = mlflow.MlflowClient()
        store.delete_experiment(store.create_experiment("rltrain"))

        def place(name):
            client = Client()
            client.open({"id": name, "sweep": None, "notes": "", "folder": name, "settings": {}})
            client.close({"status": "finished"})
            return store.get_experiment(store.get_run(client.id).info.experiment_id).name

        places = [place("a"), place("b")]
        os.environ["MLFLOW_EXPERIMENT_ID"] = store.create_experiment("mine")
        places.append(place("c"))
        print(json.dumps([places, store.get_experiment_by_name("rltrain").lifecycle_stage]))""")
    assert places == ["rltrain-2", "rltrain-2", "mine"] and stage == "deleted"


def test_a_tracker_that_never_answers_changes_nothing_and_leaves_no_process(monkeypatch):
    monkeypatch.setattr(trackers, "PATIENCE", 1)
    before = processes.descendants()
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        (warning,) = train("tracked", "log.to=[mlflow]", "log.every=1", "steps=400")["warnings"]
    train("plain", "log.every=1", "steps=400")
    assert "has not received all" in warning and outcome("tracked") == outcome("plain")
    assert processes.descendants() <= before


def test_a_missing_library_is_named_before_training(cli, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    assert "needs the wandb extra" in cli(*tiny("log.to=[wandb]")).err


def test_the_summary_names_the_users_commit_and_the_versions():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    Path("plant.py").touch()
    for command in ("init -q", "add .", "commit -qm first"):
        subprocess.run([*git, *command.split()], check=True)
    first = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    train("run", stop_at=5)
    assert summary("run")["git"] == {"commit": first, "dirty": False, "earlier_commits": []}
    subprocess.run([*git, "commit", "--allow-empty", "-qm", "second"], check=True)
    Path("plant.py").write_text("changed")
    later = train("run")
    assert (later["git"]["dirty"], later["git"]["earlier_commits"]) == (True, [first])
    assert later["versions"]["pytest"] == pytest.__version__
