"""`rltrain export` writes a run's policy as ONNX or as C, and prints how to call it."""

from functools import partial
from pathlib import Path

from rltrain.cli.arguments import split_run
from rltrain.config.commands import ExportCommand
from rltrain.config.overrides import command_settings, run_settings
from rltrain.config.problems import BUILT_IN, problem_of
from rltrain.config.schema import Settings
from rltrain.export import c, onnx
from rltrain.export.deployment import Deployment, deployment_of
from rltrain.runs import changes, origin, trust
from rltrain.runs.policies import load_for_run, refuse_without_wrappers
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, user_path
from rltrain.support.terminal import say

MOST_ENTRIES = 10  # The terminal names so many constant entries, and the file names them all.


@search.command()
def main(arguments: list[str]) -> int:
    folder, pairs = split_run("export", arguments)
    actor = [pair for pair in pairs if pair.startswith("network.actor._target_=")]
    origin.follow(folder, actor)
    settings = run_settings(folder.read_config(), actor)
    has_task_file = problem_of(settings.env).task_file() is not None
    repeated = [pair for pair in pairs if has_task_file and pair.lstrip("+~").startswith("env.")]
    own = [pair for pair in pairs if pair not in actor + repeated]
    options = command_settings("export", ExportCommand, own)
    file = folder.saved_policy(options.policy)
    if options.to:
        to = user_path(options.to)
    elif options.policy in BUILT_IN:
        to = folder.path / f"{options.policy}.onnx"
    else:
        to = file.with_suffix(".onnx")
    if to.suffix not in (".onnx", ".c") or to.is_dir():
        raise BadInput(f"to={to} must name a file that ends in .onnx or .c.")
    check_writable(to.parent, "to")

    trust.check(folder, settings, actor, trust.actor_key(file))
    policy = load_for_run(file, settings, options.policy)
    changes.refuse_outdated(folder, settings, policy.step, repeated)
    starts_trained = settings.init_from or problem_of(settings.env).starts_trained
    if policy.step <= settings.hparams.warmup_steps and not starts_trained:
        raise BadInput(
            f"{file} was saved at step {policy.step:,}, before the first update, so the policy is "
            "untrained. Resume the run, or choose another policy=."
        )
    if not options.wrappers_applied:
        refuse_without_wrappers(policy, file, "add wrappers_applied=true")

    deployment = deployment_of(policy)
    check_plant = partial(trust.check_playing, folder, settings, actor, file)
    deployment.judge(settings, options.allow_failing, check_plant)
    if to.suffix == ".c":
        _write_c(deployment, to, settings)
    else:
        _write_onnx(deployment, to)
    for note in deployment.notes(MOST_ENTRIES):
        say(note)
    return 0


def _write_c(deployment: Deployment, to: Path, settings: Settings) -> None:
    prefix, costs, difference = c.export(deployment, to, settings)
    say(f"Wrote {to} and {to.with_suffix('.h')}, with {prefix}_reset and {prefix}_act.")
    say(f"  memory  {costs.constants:,} bytes of constants, {costs.state:,} of state")
    say(f"  a call  {costs.multiplications:,} multiplications, {costs.stack:,} bytes of stack")
    if difference is None:
        say(
            "The code has not been checked against the policy: no C compiler for this machine was "
            "found. Install one, or name it in the environment variable CC."
        )
    else:
        say(f"The compiled code matches the policy to {difference:.1g} of the action range.")


def _write_onnx(deployment: Deployment, to: Path) -> None:
    policy = deployment.policy
    difference = onnx.export(deployment, to)
    say(f"Wrote {to}; onnxruntime matches the policy to {difference:.1g} of the action range.")
    say(f"  input   observation  float32 {['batch', *onnx.input_shape(policy)]}")
    if len(policy.observations.parts) > 1:
        for part in policy.observations.parts:
            say(f"            columns {part.place.start} to {part.place.stop - 1}: {part.name}")
    say(f"  output  action       float32 {['batch', *policy.actions.low.shape]}")
    if deployment.state_size:
        shape = ["batch", deployment.state_size]
        say(f"  input   state        float32 {shape}: zeros when an episode starts")
        say(f"  output  next_state   float32 {shape}: the state for the next step")
    for note in deployment.state_notes():
        say(f"            {note}")
