"""`init_from`: a new run takes over another's networks and normaliser."""

import copy
from dataclasses import asdict

from torch import Tensor
from torch.nn.functional import pad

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
from rltrain.training.collector import Collector
from rltrain.training.learner import Learner
from rltrain.training.run import Run


def _source(settings: Settings) -> RunFolder:
    try:
        return RunFolder.existing(user_path(str(settings.init_from)))
    except BadInput as error:
        raise BadInput(f"init_from: {error}") from None


def start(run: Run) -> str:
    """Returns what to tell the user."""
    settings, learner, policy = run.settings, run.learner, run.policy
    assert isinstance(learner, Learner)
    source = _source(settings)
    if not source.checkpoint.exists():
        raise BadInput(f"init_from: {source.path} has no checkpoint yet. Let it train first.")
    state = tensor_file.load(source.checkpoint, "checkpoint")
    latest = state["results"]["policies"]["latest"]
    if latest["loop"]:
        raise BadInput(
            f"init_from: {source.path} corrects a task's PID, so no run can start from it."
        )
    _refuse_mismatch(latest, policy, state["settings"], settings)
    agent, theirs = learner.agent, state["learner"]["agent"]
    keeps_critics = critics_carry_over(state["settings"], asdict(settings))
    for name, part in agent.named_children():
        if isinstance(part, Adam) or ("critics" in name and not keeps_critics):
            continue
        own = {k.removeprefix(f"{name}."): v for k, v in theirs.items() if k.startswith(f"{name}.")}
        if all(_shapes(own).get(key) == shape for key, shape in _shapes(part.state_dict()).items()):
            part.load_state_dict(own, strict=False)  # the other run may have more critics
        elif name == "critics":
            keeps_critics = False
    if learner.users_code and state["settings"]["algo"]["_target_"] == settings.algo._target_:
        learner.users_code.take_tensors(state["learner"]["own"])
    _take_policy(run, latest["weights"])
    for part in agent.modules():
        if isinstance(part, TargetNetwork) and part.leader is agent.actor_optimizer.vector:
            part.follow(1.0)
    if keeps_critics:
        for name, buffer in agent.named_buffers(recurse=False):
            buffer.copy_(theirs.get(name, buffer))
        same_scale = state["settings"]["hparams"]["reward_scale"] == settings.hparams.reward_scale
        if learner.reward_scale and same_scale:
            learner.reward_scale.load_state_dict(state["learner"]["reward_scale"])
    critics = (
        "and its critics"
        if keeps_critics
        else "with new critics, since its own are laid out otherwise"
    )
    return f"Starting from the policy of {source.path} at step {latest['step']:,}, {critics}."


def _take_policy(run: Run, weights: dict[str, Tensor]) -> None:
    """The normaliser stays the other run's, but for the entries that never varied there."""
    normalizer = run.learner.normalizer
    before = copy.deepcopy(normalizer)
    if isinstance(normalizer, Normalizer):  # the entries for the critics alone are learnt anew
        more = 0, len(normalizer.mean) - run.policy.memory.size
        weights = weights | {
            "normalizer.mean": pad(weights["normalizer.mean"], more),
            "normalizer.std": pad(weights["normalizer.std"], more, value=IGNORED_STD),
        }
    run.learner.policy.load_state_dict(weights)
    if not isinstance(normalizer, Normalizer):
        return
    unknown = normalizer.never_varied()
    if isinstance(run.collector, Collector) and run.collector.moments:
        normalizer.std[unknown] = IGNORED_STD  # until they are seen to vary
        run.collector.moments.learn_only(unknown.cpu().numpy())
    else:  # this run's log has set its own
        for mine, own in zip(normalizer.buffers(), before.buffers(), strict=True):
            mine[unknown] = own[unknown]


def _shapes(weights: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in weights.items()}


def _refuse_mismatch(theirs: State, policy: Policy, saved: State, settings: Settings) -> None:
    ours, bounds = policy.state_dict(), Actions.from_description(theirs["actions"])
    pairs = {
        **{
            f"env.{key}": (saved["env"][key], getattr(settings.env, key))
            for key in ("history", "frames", "action_repeat")
        },
        **{
            f"network.{key}": (saved["network"][key], getattr(settings.network, key))
            for key in ("hidden", "activation", "layer_norm", "actor")
        },
    }
    for key in ("observation", "action"):  # other names may mean the same, but not another order
        columns = saved["data"][key], getattr(settings.data, key)
        if all(isinstance(c, list) for c in columns) and set(columns[0]) == set(columns[1]):
            pairs[f"data.{key}"] = columns
    if not bounds.has_bounds_of(policy.actions):
        pairs["the actions"] = theirs["actions"], ours["actions"]
    before, after = _shapes(theirs["weights"]), _shapes(ours["weights"])
    for name in before | after:
        if before.get(name) != after.get(name):
            pairs[f"the shape of {name}"] = before.get(name), after.get(name)
            break
    if faults := [f"{what}: {a} there, {b} here" for what, (a, b) in pairs.items() if a != b]:
        raise BadInput(
            f"init_from: the policy of {settings.init_from} ({saved['algo']['name']} on "
            f"{saved['env']['id']}) does not fit this run ({settings.algo.name} on "
            f"{settings.env.id}).\n  " + "\n  ".join(faults) + "\nGive this run the same network "
            "and spaces, and an algorithm with the same kind of actor."
        )
