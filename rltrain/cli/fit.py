"""rltrain fit."""

from dataclasses import fields

from rltrain.cli.arguments import split_paths
from rltrain.config.commands import FitCommand
from rltrain.config.overrides import apply, command_settings, take_path
from rltrain.config.parse import parse_value, refuse_unknown_keys
from rltrain.config.schema import Data
from rltrain.control.sysid import data as records
from rltrain.control.sysid import fit
from rltrain.control.sysid.fit import identify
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
    inputs, outputs = (
        [str(name) for name in (names if isinstance(names, list) else [names])]
        for names in (options.inputs, options.outputs)
    )
    need_libraries("rltrain fit")
    data, to = _data(data_keys), user_path(options.to or "model")
    fit.check(to)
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
    with isolation.standard(threads=1):
        sampled = [record for log in logs for record in log.sampled(dt)]
        found = identify(sampled, dt, inputs, outputs, options.seed, say)
        test = found.test(test_log) if test_log else None
    for line in fit.description(found, test):
        say(line)
    fit.write(to, found, test)
    say(f"Wrote {to}. Look at {fit.PAGE}, check the bounds in {fit.TASK}, and then:")
    say(command("rltrain", f"env={to / fit.TASK}"))
    return 0


def _data(arguments: list[str]) -> Data:
    given = apply({}, arguments).get("data", {})
    refuse_unknown_keys(Data, given)
    for key in given.keys() - DATA_KEYS:
        raise BadInput(
            f"data.{key} means nothing to a fit. It takes data.{', data.'.join(DATA_KEYS)}."
        )
    return parse_value(Data, {f.name: f.metadata["earlier"] for f in fields(Data)} | given, "data")
