"""Talks to MLflow, which its own variables configure: MLFLOW_TRACKING_URI and the like."""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from rltrain.config.stored import dotted

STATUSES = {"finished": "FINISHED", "failed": "FAILED"}
# MLflow's stores limit the length of a name, and of a tag's value.
LONGEST_NAME = 240
LONGEST_TAG = 5000


class Client:
    """Takes a run's messages from the `Courier` of trackers.py, which repeats a failed call."""

    def open(self, start: dict[str, Any]) -> None:
        # The runs of a sweep would otherwise all set up a new local store at once.
        with FileLock(Path(tempfile.gettempdir(), f"rltrain-mlflow-{os.getuid()}.lock")):
            self.client = MlflowClient()
            experiment = self._experiment(self._wanted_name(start["sweep"]))
        run = self._run(experiment, start)
        self.id = run.info.run_id
        self.client.update_run(self.id, status="RUNNING")
        settings = {_name(key): str(value) for key, value in start["settings"].items()}
        # MLflow refuses to change a parameter, so one that a resume has changed becomes a tag.
        known = run.data.params
        params = [Param(key, value) for key, value in settings.items() if key not in known]
        changed = {f"now.{k}": v for k, v in settings.items() if k in known and known[k] != v}
        self.client.log_batch(self.id, params=params)
        labels = {"mlflow.note.content": start["notes"], "rltrain.sweep": start["sweep"]}
        self._tag(changed | labels)

    def _run(self, experiment: str, start: dict[str, Any]) -> Run:
        """Returns MLflow's run with this run's id, which is new unless the run is resumed."""
        query = f"tags.`rltrain.id` = '{start['id']}'"
        found = self.client.search_runs([experiment], query, max_results=1)
        if found:
            return found[0]
        name = Path(start["folder"]).name
        return self.client.create_run(experiment, tags={"rltrain.id": start["id"]}, run_name=name)

    def _wanted_name(self, sweep: str | None) -> str:
        """Returns the name of the experiment that the user's variables or the sweep ask for."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        number = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if name:
            return name
        if number:
            return self.client.get_experiment(number).name
        return sweep or "rltrain"

    def _experiment(self, wanted: str) -> str:
        """Returns the experiment's id, and creates the experiment if need be.

        A deleted experiment keeps its name, and restoring it would bring back the runs that the
        user has deleted. So `NAME-2` and so on take its place.
        """
        name = wanted
        number = 1
        while found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "active":
                return found.experiment_id
            number += 1
            name = f"{wanted}-{number}"
        return self.client.create_experiment(name)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(self.id, [Metric(_name(k), v, now, step) for k, v in values.items()])

    def close(self, summary: dict[str, Any]) -> None:
        self._tag(dotted({"summary": summary}))
        self.client.set_terminated(self.id, STATUSES.get(summary["status"], "KILLED"))

    def _tag(self, values: dict[str, Any]) -> None:
        given = {key: value for key, value in values.items() if value not in (None, "")}
        tags = [RunTag(_name(key), str(value)[:LONGEST_TAG]) for key, value in given.items()]
        self.client.log_batch(self.id, tags=tags)


def _name(key: str) -> str:
    """MLflow takes few characters in a name, and nothing that reads as an unusual path."""
    parts = key[:LONGEST_NAME].split("/")
    return "/".join(re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in parts)
