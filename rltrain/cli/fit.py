"""rltrain fit."""

from dataclasses import fields

from rltrain.cli.arguments import split_paths
from rltrain.config.commands import FitCommand
from rltrain.config.composing.overrides import apply, take_path
from rltrain.config.parse import parse_value, refuse_unknown_keys
from rltrain.config.saved_runs import command_settings
from rltrain.config.schema import Data
from rltrain.data.logs.formats import need_libraries
from rltrain.fitting import folder, records
from rltrain.fitting.identify import identify
from rltrain.support import modes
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
    inputs, outputs = (
        [str(name) for name in (names if isinstance(names, list) else [names])]
        for names in (options.inputs, options.outputs)
    )
    need_libraries("rltrain fit")
    data, to = _data(data_keys), user_path(options.to or "model")
    folder.check(to)
    logs = [records.read(str(path), data, inputs, outputs) for path in paths]
    test_log = records.read(test_path, data, inputs, outputs) if test_path else None
    dt = options.dt or float(f"{logs[0].period or 1:.4g}")
    for path, log in zip(paths, logs, strict=True):
        say(f"Read {path}: {len(log.outputs):,} rows in {len(log.records):,} records")
        for remark in log.remarks:
            say(f"  {remark}")
    if not (options.dt or logs[0].period):
        say("  Times will count rows. To count in the plant's unit, give a row's time as dt=.")
    if test_log:
        test_log.stride(dt)  # which refuses another rate, before the wait
    with modes.standard(threads=1):
        sampled = [record for log in logs for record in log.sampled(dt)]
        found = identify(sampled, dt, inputs, outputs, options.seed, say)
        test = found.test(test_log) if test_log else None
    for line in folder.description(found, test):
        say(line)
    folder.write(to, found, test)
    say(f"Wrote {to}. Look at {folder.PAGE}, check the bounds in {folder.TASK}, and then:")
    say(command("rltrain", f"env={to / folder.TASK}"))
    return 0


def _data(arguments: list[str]) -> Data:
    given = apply({}, arguments).get("data", {})
    refuse_unknown_keys(Data, given)
    for key in given.keys() - DATA_KEYS:
        raise BadInput(
            f"data.{key} means nothing to a fit. It takes data.{', data.'.join(DATA_KEYS)}."
        )
    return parse_value(Data, {f.name: f.metadata["earlier"] for f in fields(Data)} | given, "data")
