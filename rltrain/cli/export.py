"""rltrain export."""

from pathlib import Path

from rltrain.cli.arguments import split_run
from rltrain.config.commands import ExportCommand
from rltrain.config.overrides import command_settings, run_settings
from rltrain.config.schema import Settings
from rltrain.control.controller import ACTION, STATUS, TaskPolicy
from rltrain.control.task import PID
from rltrain.export import c, onnx
from rltrain.export.c import usage_notes
from rltrain.policy.policy import Policy
from rltrain.runs import trust
from rltrain.runs.policies import load_for_run, refuse_without_wrappers
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, user_path
from rltrain.support.terminal import say

MOST_ENTRIES = 10  # of those that never varied, on the terminal


def main(arguments: list[str]) -> int:
    folder, pairs = split_run("export", arguments)
    actor = [pair for pair in pairs if pair.startswith("network.actor._target_=")]
    options = command_settings("export", ExportCommand, [p for p in pairs if p not in actor])
    settings = run_settings(folder.read_config(), actor)
    file = folder.saved_policy(options.policy)
    usual = folder.policy(PID) if options.policy == PID else file
    to = user_path(options.to) if options.to else usual.with_suffix(".onnx")
    if to.suffix not in (".onnx", ".c") or to.is_dir():
        raise BadInput(f"to={to} must name a file that ends in .onnx or .c.")
    check_writable(to.parent, "to")
    trust.check(folder, settings, actor, trust.actor_key(file))
    policy = load_for_run(file, settings, options.policy)
    if policy.step <= settings.hparams.warmup_steps and not (
        settings.init_from or settings.env.plant
    ):
        raise BadInput(
            f"{file} is of step {policy.step:,}, before the first update, so it is untrained. "
            "Resume the run, or choose another policy=."
        )
    if not options.wrappers_applied:
        refuse_without_wrappers(policy, file, "add wrappers_applied=true")
    if to.suffix == ".c":
        _as_c(policy, to, settings)
    else:
        _as_onnx(policy, to)
    for note in usage_notes(policy, MOST_ENTRIES):
        say(note)
    return 0


def _as_c(policy: Policy, to: Path, settings: Settings) -> None:
    prefix, costs, difference = c.export(policy, to, settings)
    say(f"Wrote {to} and {to.with_suffix('.h')}, with {prefix}_reset and {prefix}_act.")
    say(f"  memory  {costs.constants:,} bytes of constants, {costs.state:,} of state")
    say(f"  a call  {costs.multiplications:,} multiplications, {costs.stack:,} bytes of stack")
    if difference is None:
        say(
            "The code has not been checked against the policy: no C compiler here makes programs "
            "for this machine. Install one, or name it in the variable CC."
        )
    else:
        say(f"Compiled, it matches the policy to {difference:.1g} of the action range.")


def _as_onnx(policy: Policy, to: Path) -> None:
    error_size = onnx.export(policy, to)
    say(f"Wrote {to}; onnxruntime matches the policy to {error_size:.1g} of the action range.")
    say(f"  input   observation  float32 {['batch', *onnx.input_shape(policy)]}")
    if len(parts := policy.observations.parts) > 1:
        for part in parts:
            say(f"            columns {part.place.start} to {part.place.stop - 1}: {part.name}")
    say(f"  output  action       float32 {['batch', *policy.actions.low.shape]}")
    if size := onnx.state_size(policy):
        say(f"  input   state        float32 {['batch', size]}: zeros when an episode starts")
        say(f"  output  next_state   float32 {['batch', size]}: the state for the next step")
    if isinstance(policy, TaskPolicy):
        say(f"            column {STATUS} is the status, and the action starts at column {ACTION}")
