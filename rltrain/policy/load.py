"""Opens a saved policy."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from rltrain.agents.base import ActorClass
from rltrain.envs.actions import Actions
from rltrain.envs.history import Frames, History
from rltrain.envs.observations import Observations
from rltrain.envs.pictures import Picture
from rltrain.envs.spaces import Spaces
from rltrain.policy.policy import Policy, Usage
from rltrain.settings.parse import parse_value
from rltrain.settings.schema import Algo, Env, Network, Settings
from rltrain.storage import tensor_file
from rltrain.storage.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.imports import locate


def load_policy(
    path: str | PathLike[str], actor: ActorClass | None = None, wrappers_applied: bool = False
) -> Policy:
    """Opens a policy file, or a run folder's latest policy. It imports nothing the file names.

    The result maps one raw observation to one action. If the run used `network.actor`,
    pass that class as `actor`. If its wrappers changed observations or actions, put the same
    ones around the plant, and say so with `wrappers_applied`.
    """
    file = user_path(path)
    if file.is_dir():
        file = RunFolder(file).policy("latest")
    policy = _open(file, lambda network: _given_actor(file, network, actor))
    policy.usage = policy.usage or _usage_from_config(file)
    if not wrappers_applied:
        refuse_without_wrappers(policy, file, "call load_policy(path, wrappers_applied=True)")
    return policy


def refuse_without_wrappers(policy: Policy, file: Path, remedy: str) -> None:
    if policy.usage and policy.usage.wrappers:
        raise BadInput(
            f"{file} was trained behind {', '.join(policy.usage.wrappers)}. Wrappers are not part "
            "of a policy, and without them it acts on other observations, or gives other actions, "
            f"than in training. Put the same around your plant, and {remedy}."
        )


def _usage_from_config(file: Path) -> Usage | None:
    """For a file that does not say, while it lies in its run's folder."""
    run = RunFolder(file.parent.parent if file.parent.name == "policies" else file.parent)
    if not run.holds_run():
        return None
    settings = parse_value(Env, run.read_config()["env"], "env")
    return Usage.of(settings, dt=None, wrappers_matter=True)


def load_for_run(file: Path, settings: Settings) -> Policy:
    """Unlike `load_policy`, this imports the actor class that the run's config.yaml names."""
    named = settings.network.actor

    def actor_class(network: Network) -> ActorClass | None:
        located = locate(named["_target_"], "network.actor") if named and network.actor else None
        return _given_actor(file, network, located)

    policy = _open(file, actor_class)
    policy.usage = policy.usage or Usage.of(settings.env, dt=None, wrappers_matter=True)
    return policy


def _given_actor(file: Path, network: Network, actor: ActorClass | None) -> ActorClass | None:
    if network.actor and actor is None:
        raise BadInput(
            f"{file} holds weights for your class {network.actor['_target_']!r}, and loading never "
            "imports code. Import the class and pass it: load_policy(path, actor=YourActor)."
        )
    if actor is not None and not network.actor:
        raise BadInput(f"{file} uses rltrain's own actor. Call load_policy without actor=.")
    return actor


def _open(file: Path, actor_class: Callable[[Network], ActorClass | None]) -> Policy:
    state = tensor_file.load(file, "policy")
    algo = parse_value(Algo, state["settings"]["algo"], "algo")
    network = parse_value(Network, state["settings"]["network"], "network")
    actor = actor_class(network)
    observations = Observations.from_description(state["observations"])
    actions = Actions.from_description(state["actions"])
    picture = Picture(**state["picture"]) if state["picture"] else None
    history = (Frames if picture else History)(state["history"], observations.size, actions.size)
    policy = Policy(Spaces(observations, actions, history, picture), algo, network, actor)
    policy.usage = Usage(**state["usage"]) if state["usage"] else None
    try:
        policy.load_state_dict(state)
    except RuntimeError as error:
        raise BadInput(f"{file} does not fit the actor class. Use it as trained. {error}") from None
    return policy
