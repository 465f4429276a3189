"""Talks to MLflow, which its own variables configure: MLFLOW_TRACKING_URI and the like."""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from rltrain.config.stored import dotted

STATUSES = {"finished": "FINISHED", "failed": "FAILED"}


class Client:
    def open(self, start: dict[str, Any]) -> None:
        # The runs of a sweep would otherwise all set up a new local store at once.
        with FileLock(Path(tempfile.gettempdir(), f"rltrain-mlflow-{os.getuid()}.lock")):
            self.client = MlflowClient()
            experiment = self._experiment(self._wanted_name(start["sweep"]))
        ours = f"tags.`rltrain.id` = '{start['id']}'"
        (run,) = self.client.search_runs([experiment], ours, max_results=1) or [
            self.client.create_run(
                experiment, tags={"rltrain.id": start["id"]}, run_name=Path(start["folder"]).name
            )
        ]
        self.id = run.info.run_id
        self.client.update_run(self.id, status="RUNNING")
        settings = {_name(key): str(value) for key, value in start["settings"].items()}
        # MLflow refuses to change a parameter, so one that a resume has changed becomes a tag.
        params = [
            Param(key, value) for key, value in settings.items() if key not in run.data.params
        ]
        changed = {f"now.{k}": v for k, v in settings.items() if run.data.params.get(k, v) != v}
        self.client.log_batch(self.id, params=params)
        self._tag(
            changed | {"mlflow.note.content": start["notes"], "rltrain.sweep": start["sweep"]}
        )

    def _wanted_name(self, sweep: str | None) -> str:
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            return name
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return self.client.get_experiment(number).name
        return sweep or "rltrain"

    def _experiment(self, wanted: str) -> str:
        """Its id. A deleted experiment keeps its name, so `NAME-2` and so on take its place.

        Restoring it would bring back the runs that the user has deleted.
        """
        name, number = wanted, 1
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
        tags = [RunTag(_name(k), str(v)[:5000]) for k, v in values.items() if v not in (None, "")]
        self.client.log_batch(self.id, tags=tags)


def _name(key: str) -> str:
    """MLflow takes few characters in a name, and nothing that reads as an unusual path."""
    return "/".join(re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in key[:240].split("/"))
