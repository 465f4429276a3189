"""`rltrain resume`, which continues a run from its checkpoint."""

from rltrain.cli.arguments import split_run
from rltrain.config.overrides import run_settings
from rltrain.runs import changes, origin, provenance, trust
from rltrain.runs.status import RunTerminal, conclude
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.terminal import say
from rltrain.training.launch import train_in


@search.command()
def main(arguments: list[str]) -> int:
    folder, pairs = split_run("resume", arguments)
    for pair in pairs:
        if pair.partition("=")[0].lstrip("+") in ("out", "jobs"):
            raise BadInput(
                f"{pair} does not apply: a run resumes alone, in its own folder. Drop the key. You "
                "may move the run folder first."
            )
    origin.follow(folder, pairs)
    settings = run_settings(folder.read_config(), pairs)
    for note in provenance.notes(folder, settings, from_the_start=False):
        say(note)
    trust.check(folder, settings, pairs)
    change = changes.in_task(folder, settings)
    if change:
        say(f"{change}. The run keeps its old task. For the new task, start a new run.")
    return conclude(train_in(settings, folder.path, RunTerminal(), resume=True))
