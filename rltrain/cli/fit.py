"""`rltrain fit`: identifies a model of a plant from its logs."""

from dataclasses import fields
from typing import Any

from rltrain.cli.arguments import split_paths
from rltrain.config.commands import FitCommand
from rltrain.config.overrides import apply, command_settings, take_path
from rltrain.config.parse import parse_value, refuse_unknown_keys
from rltrain.config.schema import Data
from rltrain.control.sysid import data, results
from rltrain.control.sysid.fit import identify
from rltrain.control.sysid.logged_pid import find_loops
from rltrain.envs import isolation
from rltrain.logs.open import need_libraries
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.terminal import command, say

USAGE = "rltrain fit log.csv 'inputs=[valve]' 'outputs=[temp]' to=MODEL"
DATA_KEYS = ("episode", "terminated", "truncated", "time", "missing", "encoding")


def main(arguments: list[str]) -> int:
    paths, pairs = split_paths(arguments)
    test_path, pairs = take_path(pairs, "test")
    data_keys = [pair for pair in pairs if pair.lstrip("+").startswith("data.")]
    options = command_settings("fit", FitCommand, [p for p in pairs if p not in data_keys])
    if not (paths and options.inputs and options.outputs):
        raise BadInput(f"Name a log, its inputs and its outputs: {USAGE}")
    inputs = _names(options.inputs)
    outputs = _names(options.outputs)
    need_libraries("rltrain fit")
    data_settings = _data_settings(data_keys)
    to = user_path(options.to or "model")
    results.check_folder(to)
    logs = [data.read(str(path), data_settings, inputs, outputs) for path in paths]
    test_log = data.read(test_path, data_settings, inputs, outputs) if test_path else None
    dt = options.dt or float(f"{logs[0].period or 1:.4g}")
    for path, log in zip(paths, logs, strict=True):
        say(f"Read {path}: {len(log.outputs):,} rows in {len(log.experiments):,} segments")
        for remark in log.remarks:
            say(f"  {remark}")
    if not (options.dt or logs[0].period):
        say("  Time is counted in rows. For the plant's unit, give the time between rows as dt=.")
    if test_log:
        test_log.stride(dt)  # This refuses a log of another rate before the long fit.
    with isolation.standard(threads=1):
        experiments = [experiment for log in logs for experiment in log.resampled(dt)]
        longest = max(logs, key=lambda log: len(log.outputs))
        loops = find_loops(longest, inputs, outputs, dt / longest.stride(dt))
        found = identify(experiments, dt, inputs, outputs, loops, options.seed, say)
        test = found.test(test_log) if test_log else None
    for line in results.describe(found, test):
        say(line)
    results.write(to, found, test)
    say(f"Wrote {to}. Look at {results.PAGE}, check the bounds in {results.TASK}, and then:")
    say(command("rltrain", f"env={to / results.TASK}"))
    return 0


def _names(given: Any) -> list[str]:
    """Returns the names of columns, of which a single one needs no brackets."""
    return [str(name) for name in given] if isinstance(given, list) else [str(given)]


def _data_settings(arguments: list[str]) -> Data:
    """Returns the settings of the log's reader, and refuses those that only offline RL uses."""
    given = apply({}, arguments).get("data", {})
    refuse_unknown_keys(Data, given)
    for key in given:
        if key not in DATA_KEYS:
            raise BadInput(
                f"data.{key} does not apply to rltrain fit, which takes "
                f"data.{', data.'.join(DATA_KEYS)}."
            )
    defaults = {field.name: field.metadata["earlier"] for field in fields(Data)}
    return parse_value(Data, defaults | given, "data")
