"""rltrain export."""

from pathlib import Path

from rltrain.cli.arguments import split_run
from rltrain.compose.commands import command_settings, run_settings
from rltrain.policy.export import c, onnx
from rltrain.policy.load import load_for_run
from rltrain.policy.policy import Policy
from rltrain.settings.commands import ExportCommand
from rltrain.settings.schema import Settings
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, user_path
from rltrain.tracking.terminal import say


def main(arguments: list[str]) -> int:
    folder, pairs = split_run("export", arguments)
    options, settings = command_settings("export", ExportCommand, pairs), run_settings(folder)
    file = folder.saved_policy(options.policy)
    to = user_path(options.to) if options.to else file.with_suffix(".onnx")
    if to.suffix not in (".onnx", ".c") or to.is_dir():
        raise BadInput(f"to={to} must name a file that ends in .onnx or .c.")
    check_writable(to.parent, "to")
    policy = load_for_run(file, settings)
    if to.suffix == ".c":
        _as_c(policy, to, settings)
    else:
        _as_onnx(policy, to)
    if (repeat := settings.env.action_repeat) > 1:
        say(f"Hold each action for {repeat} of the plant's steps, as in training.")
    return 0


def _as_c(policy: Policy, to: Path, settings: Settings) -> None:
    prefix, costs, difference, why_unchecked = c.export(policy, to, settings)
    say(f"Wrote {to} and {to.with_suffix('.h')}, with {prefix}_reset and {prefix}_act.")
    say(f"  memory  {costs.constants:,} bytes of constants, {costs.state:,} of state")
    say(f"  a call  {costs.multiplications:,} multiplications, {costs.stack:,} bytes of stack")
    if difference is None:
        say(f"The code has not been checked against the policy: {why_unchecked}.")
    else:
        say(f"Compiled, it matches the policy to {difference:.1g} of the action range.")


def _as_onnx(policy: Policy, to: Path) -> None:
    make_folder(to.parent, "to")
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
