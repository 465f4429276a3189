"""rltrain export."""

from rltrain.cli.arguments import split_run
from rltrain.cli.eval import open_policy
from rltrain.cli.terminal import say
from rltrain.config.commands import command_settings, run_settings
from rltrain.errors import BadInput
from rltrain.export import export, input_shape
from rltrain.files import make_folder, user_path
from rltrain.settings import ExportCommand


def main(arguments: list[str]) -> int:
    folder, pairs = split_run("export", arguments)
    options = command_settings("export", ExportCommand, pairs)
    file, policy = open_policy(folder, run_settings(folder), options.policy)
    to = user_path(options.to) if options.to else file.with_suffix(".onnx")
    if to.suffix != ".onnx" or to.is_dir():
        raise BadInput(f"to={to} must name a file that ends in .onnx.")
    make_folder(to.parent, "to")
    error_size = export(policy, to)
    say(f"Wrote {to}; onnxruntime matches the policy to {error_size:.1g} of the action range.")
    say(f"  input   observation  float32 {['batch', *input_shape(policy)]}")
    if len(parts := policy.observations.parts) > 1:
        for part in parts:
            say(f"            columns {part.place.start} to {part.place.stop - 1}: {part.name}")
    say(f"  output  action       float32 {['batch', *policy.actions.low.shape]}")
    return 0
