"""rltrain eval."""

from pathlib import Path

import numpy as np
import torch
from scipy import stats

from rltrain.cli.arguments import split_run
from rltrain.cli.terminal import number, say
from rltrain.config.commands import command_settings, run_settings
from rltrain.envs.environment import Environment
from rltrain.errors import BadInput
from rltrain.imports import locate
from rltrain.policy import FILES, Policy, load_policy
from rltrain.runs.folder import RunFolder
from rltrain.settings import EvalCommand, Settings
from rltrain.training import video
from rltrain.training.evaluation import Evaluator, cap_notice, summarize

RUN_KEYS = ("env=", "env.", "eval.max_steps=")


def main(arguments: list[str]) -> int:
    folder, pairs = split_run("eval", arguments)
    for_run = [pair for pair in pairs if pair.lstrip("+~").startswith(RUN_KEYS)]
    options = command_settings("eval", EvalCommand, [p for p in pairs if p not in for_run])
    if any(pair.lstrip("+").startswith(("env.num_envs", "env.subprocess")) for pair in for_run):
        raise BadInput("eval uses one environment. Drop env.num_envs and env.subprocess.")
    settings = run_settings(folder, for_run)
    file, policy = open_policy(folder, settings, options.policy)

    torch.set_num_threads(1)  # on one observation at a time, more only wait for each other
    with Environment(settings.env) as env:
        _check_spaces(env, policy)
        evaluator = Evaluator(env, settings.eval.max_steps)
        episodes = list(evaluator.episodes(policy, options.seed, options.episodes))
    row, count = summarize(policy.step, episodes), options.episodes
    say(f"The {options.policy} policy, saved at step {policy.step:,}, on {settings.env.id}")
    say(f"  episodes  {count}, reset seeds {options.seed} to {options.seed + count - 1}")
    spread = ""
    if count > 1:
        margin = stats.t.ppf(0.975, count - 1) * row.return_std / np.sqrt(count - 1)
        low, high = number(row.return_mean - margin), number(row.return_mean + margin)
        spread = f" (95% interval {low} to {high}; standard deviation {number(row.return_std)})"
    say(f"  return    {number(row.return_mean)}{spread}")
    say(f"  length    {row.length_mean:,.1f}")
    if row.success_rate is not None:
        say(f"  success   {row.success_rate:.0%}")
    if notice := cap_notice(episodes):
        say(notice)
    if options.video:
        video.mp4(settings, file, options.seed, to=file.with_suffix(".mp4"))
        say(f"  video     {file.with_suffix('.mp4')}")
    return 0


def open_policy(folder: RunFolder, settings: Settings, which: str) -> tuple[Path, Policy]:
    """Unlike `load_policy`, this imports the actor class that the run's config.yaml names."""
    file = folder.path / FILES[which]
    if not file.exists():
        remedy = "Use policy=latest" if which == "best" else "Let it train, or resume it"
        raise BadInput(f"{folder.path} has saved no {which} policy yet. {remedy}.")
    target = settings.network.actor
    return file, load_policy(file, locate(target["_target_"], "network.actor") if target else None)


def _check_spaces(env: Environment, policy: Policy) -> None:
    if env.observations.describe() != policy.observations.describe():
        theirs, ours = env.observations.describe(), policy.observations.describe()
    elif env.actions.describe() != policy.actions.describe():
        theirs, ours = [env.actions.describe()], [policy.actions.describe()]
    else:
        return
    raise BadInput(
        f"The policy was trained for {ours}, but this environment has {theirs}. "
        "Use overrides that keep the spaces as they were."
    )
