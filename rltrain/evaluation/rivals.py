"""What `baseline=` names: the user's own law, a task's PID, or another run's policy."""

from collections.abc import Mapping
from typing import Any

from rltrain.config.checks import validate
from rltrain.config.names import names_code
from rltrain.config.task import PID
from rltrain.controllers.base import Controller
from rltrain.controllers.own import Law, OwnController
from rltrain.controllers.policy import Policy
from rltrain.plants.simulator import Simulator
from rltrain.runs import trust
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import load_for_run, pid_of
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path


class Rival:
    def __init__(
        self, name: str, key: str, policy: Policy, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """`key` is the setting that gave the name, and `kwargs` are for the user's class."""
        self.found: Law | Policy
        if name == PID:
            self.found = pid_of(policy)
        elif not names_code(name):
            self.found = _policy_of(RunFolder.existing(user_path(name)))
        else:
            self.found = Law(name, key, kwargs)
        if kwargs and not self.is_law:
            raise BadInput(f"{key}.{min(kwargs)} is for a class of your own, and {name} is none.")

    @property
    def is_law(self) -> bool:
        return isinstance(self.found, Law)

    def controlling(self, simulator: Simulator, copies: int) -> Controller:
        if isinstance(self.found, Law):
            return OwnController(self.found, copies, simulator.actions, simulator.boundary)
        self.found.refuse_other_spaces(simulator.observations, simulator.actions)
        return self.found


def _policy_of(folder: RunFolder) -> Policy:
    settings, file = validate(folder.read_config(), is_stored=True), folder.saved_policy("latest")
    trust.check(folder, settings, [], trust.actor_key(file))
    return load_for_run(file, settings)
