"""Starts a new run from the networks and the normaliser of the run that `init_from` names."""

import copy
from dataclasses import asdict
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from rltrain.agents.base import Agent
from rltrain.agents.optimizer import Adam, TargetNetwork
from rltrain.config.schema import Settings
from rltrain.config.stored import critics_carry_over
from rltrain.policy.actions import Actions
from rltrain.policy.normalizer import IGNORED_STD, Normalizer
from rltrain.policy.policy import Policy
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.tensor_file import State
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.training.learner import Learner
from rltrain.training.run import Run

# These settings decide what a policy's weights mean, so both runs must agree on them.
SHARED_KEYS = {
    "env": ("history", "frames", "action_repeat"),
    "network": ("hidden", "activation", "layer_norm", "actor"),
}


def start(run: Run) -> str:
    """Loads the other run's networks into this run. Returns what to tell the user."""
    settings = run.settings
    learner = run.updater
    assert isinstance(learner, Learner)
    source = _source(settings)
    state = tensor_file.load(source.checkpoint, "checkpoint")
    saved = state["settings"]
    latest = state["results"]["policies"]["latest"]
    if latest["loop"]:
        raise BadInput(
            f"init_from: {source.path} corrects a task's PID or LQG, so no run can start from it."
        )
    if not (state["learner"]["updates"] or saved["init_from"]):
        raise BadInput(f"init_from: {source.path} has made no updates yet. Let it train first.")
    _refuse_mismatch(latest, run.policy, saved, settings)

    agent = learner.agent
    may_take_critics = critics_carry_over(saved, asdict(settings))
    has_critics = _take_networks(agent, state["learner"]["agent"], may_take_critics)
    if learner.users_code and saved["algo"]["_target_"] == settings.algo._target_:
        learner.users_code.take_tensors(state["learner"]["own"])
    _take_policy(run, latest["weights"])
    for part in agent.modules():
        if isinstance(part, TargetNetwork) and part.leader is agent.actor_optimizer.vector:
            part.follow(1.0)  # The actor's target starts from the policy that was taken.

    message = f"Starting from the policy of {source.path} at step {latest['step']:,}"
    if not has_critics:
        return f"{message}, with new critics, since that run's critics have another architecture."
    # The critics' values make sense only with the agent's own buffers and the reward scale.
    for name, buffer in agent.named_buffers(recurse=False):
        buffer.copy_(state["learner"]["agent"].get(name, buffer))
    if learner.reward_scale and saved["hparams"]["reward_scale"] == settings.hparams.reward_scale:
        learner.reward_scale.load_state_dict(state["learner"]["reward_scale"])
    return f"{message}, and its critics."


def _source(settings: Settings) -> RunFolder:
    try:
        source = RunFolder.existing(user_path(str(settings.init_from)))
    except BadInput as error:
        raise BadInput(f"init_from: {error}") from None
    if not source.checkpoint.exists():
        raise BadInput(f"init_from: {source.path} has no checkpoint yet. Let it train first.")
    return source


def _take_networks(agent: Agent, weights: dict[str, Tensor], takes_critics: bool) -> bool:
    """Loads each network whose shapes fit. Returns whether the critics were among them."""
    for name, part in agent.named_children():
        if isinstance(part, Adam) or ("critics" in name and not takes_critics):
            continue
        prefix = f"{name}."
        theirs = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        if _shapes(part.state_dict()).items() <= _shapes(theirs).items():
            part.load_state_dict(theirs, strict=False)  # The other run may have more critics.
        elif name == "critics":
            takes_critics = False
    return takes_critics


def _take_policy(run: Run, weights: dict[str, Tensor]) -> None:
    """Loads the policy. Its normaliser stays fixed, but for the entries that never varied."""
    normalizer = run.updater.normalizer
    if not isinstance(normalizer, Normalizer):
        run.updater.policy.load_state_dict(weights)
        return
    own = copy.deepcopy(normalizer)
    # A policy lacks the entries that only the critics see, so they count as never varied.
    padding = 0, len(normalizer.mean) - run.policy.memory.size
    padded = {
        "normalizer.mean": pad(weights["normalizer.mean"], padding),
        "normalizer.std": pad(weights["normalizer.std"], padding, value=IGNORED_STD),
    }
    run.updater.policy.load_state_dict(weights | padded)
    unknown = normalizer.never_varied()
    if run.collector and run.collector.moments:
        normalizer.std[unknown] = IGNORED_STD  # They are ignored until they are seen to vary.
        run.collector.moments.learn_only(unknown.cpu().numpy())
    else:  # This run's log has set the moments already.
        normalizer.mean[unknown] = own.mean[unknown]
        normalizer.std[unknown] = own.std[unknown]


def _refuse_mismatch(theirs: State, policy: Policy, saved: State, settings: Settings) -> None:
    """Refuses the policy `theirs`, made with the `saved` settings, if it does not fit this run."""
    wanted = asdict(settings)
    ours = policy.state_dict()
    pairs: dict[str, tuple[Any, Any]] = {}  # Each holds a value there, and the value here.
    for section, keys in SHARED_KEYS.items():
        for key in keys:
            pairs[f"{section}.{key}"] = saved[section][key], wanted[section][key]
    # A log's columns may mean the same under other names, but not in another order.
    for key in ("observation", "action"):
        there = saved["data"][key]
        here = wanted["data"][key]
        if isinstance(there, list) and isinstance(here, list) and set(there) == set(here):
            pairs[f"data.{key}"] = there, here
    if not Actions.from_description(theirs["actions"]).has_bounds_of(policy.actions):
        pairs["the actions"] = theirs["actions"], ours["actions"]
    before = _shapes(theirs["weights"])
    after = _shapes(ours["weights"])
    reshaped = [name for name in before | after if before.get(name) != after.get(name)]
    if reshaped:
        name = reshaped[0]
        pairs[f"the shape of {name}"] = before.get(name), after.get(name)
    faults = [f"\n  {what}: {a} there, {b} here" for what, (a, b) in pairs.items() if a != b]
    if faults:
        raise BadInput(
            f"init_from: the policy of {settings.init_from} ({saved['algo']['name']} on "
            f"{saved['env']['id']}) does not fit this run ({settings.algo.name} on "
            f"{settings.env.id}).{''.join(faults)}\nGive this run the same network "
            "and spaces, and an algorithm with the same kind of actor."
        )


def _shapes(weights: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in weights.items()}
