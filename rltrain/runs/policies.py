"""Opens a saved policy, or makes a blank one for weights to be loaded into."""

from collections.abc import Callable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name

from torch import nn

from rltrain.agents.base import ActorClass, NetworkSpec, agent_class, borrowed_torch_generator
from rltrain.config.parse import parse_value
from rltrain.config.problems import BUILT_IN
from rltrain.config.schema import Algo, Network, Settings
from rltrain.policy.actions import Actions
from rltrain.policy.normalizer import Normalizer, normalized
from rltrain.policy.observations import Observations
from rltrain.policy.pictures import Picture
from rltrain.policy.policy import Policy, Spaces, Usage
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.imports import locate

# This class opens a policy file that holds a control law, under the key "loop".
WITH_CONTROL_LAW = "rltrain.control.service:TaskPolicy"


def load_policy(
    path: str | PathLike[str], actor: ActorClass | None = None, wrappers_applied: bool = False
) -> Policy:
    """Opens a policy file, or a run folder's latest policy. It imports nothing the file names.

    The result maps one raw observation to one action. If the run used `network.actor`,
    pass that class as `actor`. If its wrappers changed observations or actions, put the same
    ones around the environment, and say so with `wrappers_applied`.
    """
    file = user_path(path)
    if file.is_dir():
        file = RunFolder(file).policy("latest")
    policy = _open(file, lambda network: _given_actor(file, network, actor))
    if not wrappers_applied:
        refuse_without_wrappers(policy, file, "call load_policy(path, wrappers_applied=True)")
    return policy


def refuse_without_wrappers(policy: Policy, file: Path, remedy: str) -> None:
    """Refuses a policy whose training wrappers changed its observations or its actions."""
    if policy.usage and policy.usage.wrappers:
        raise BadInput(
            f"{file} was trained with the wrappers {', '.join(policy.usage.wrappers)}. Wrappers "
            "are not part of a policy, and without them the policy's observations or actions "
            "differ from those in training. Apply the same wrappers to your environment, and "
            f"{remedy}."
        )


def load_for_run(file: Path, settings: Settings, which: str | int = "") -> Policy:
    """Unlike `load_policy`, this imports the actor class that the run's config.yaml names.

    `which` is the value of `policy=`, which may name a built-in controller that the file holds too.
    """
    named = settings.network.actor

    def actor_class(network: Network) -> ActorClass | None:
        located = locate(named["_target_"], "network.actor") if named and network.actor else None
        return _given_actor(file, network, located)

    policy = _open(file, actor_class)
    return policy.built_in(str(which)) if which in BUILT_IN else policy


def blank_policy(
    spaces: Spaces,
    algo: Algo,
    network: Network,
    actor_class: ActorClass | None = None,
    kind: type[Policy] = Policy,
) -> Policy:
    """Returns a policy with untrained weights. torch's global generator is left as it was."""
    spec = NetworkSpec.of(spaces, algo, network)
    with borrowed_torch_generator(0):
        actor = agent_class(algo.name).blank_policy(spec, actor_class)
    normalizer = Normalizer(spec.obs_size) if network.normalize_obs else nn.Identity()
    settings = {"algo": asdict(algo), "network": asdict(network)}
    return kind(spaces, normalized(normalizer, actor), settings)


def _given_actor(file: Path, network: Network, actor: ActorClass | None) -> ActorClass | None:
    """Returns `actor`, having checked that a class is given exactly if the file needs one."""
    if network.actor and actor is None:
        raise BadInput(
            f"{file} holds weights for your class {network.actor['_target_']!r}, and loading never "
            "imports code. Import the class and pass it: load_policy(path, actor=YourActor)."
        )
    if actor is not None and not network.actor:
        raise BadInput(f"{file} uses rltrain's own actor. Call load_policy without actor=.")
    return actor


def _open(file: Path, actor_class: Callable[[Network], ActorClass | None]) -> Policy:
    """`actor_class` is given the file's network settings, and finds the user's class, if any."""
    state = tensor_file.load(file, "policy")
    algo = parse_value(Algo, state["settings"]["algo"], "algo")
    network = parse_value(Network, state["settings"]["network"], "network")
    actor = actor_class(network)
    observations = Observations.from_description(state["observations"])
    actions = Actions.from_description(state["actions"])
    picture = Picture(**state["picture"]) if state["picture"] else None
    kind = resolve_name(WITH_CONTROL_LAW) if state["loop"] else Policy
    spaces = Spaces(observations, actions, kind.load_memory(state), picture)
    policy = blank_policy(spaces, algo, network, actor, kind)
    policy.usage = Usage(**state["usage"]) if state["usage"] else None
    policy.verdict = state["verdict"]
    try:
        policy.load_state_dict(state)
    except RuntimeError as error:
        raise BadInput(
            f"{file} does not fit the actor class. Pass the class as it was in training. {error}"
        ) from None
    return policy
