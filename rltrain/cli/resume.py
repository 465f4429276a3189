"""rltrain resume."""

from rltrain.api import trust
from rltrain.api.training import train_in
from rltrain.cli.arguments import split_run
from rltrain.compose.commands import run_settings
from rltrain.support.errors import BadInput
from rltrain.tracking.terminal import conclude


def main(arguments: list[str]) -> int:
    folder, pairs = split_run("resume", arguments)
    for pair in pairs:
        if pair.partition("=")[0].lstrip("+") in ("out", "jobs"):
            raise BadInput(
                f"{pair} does not apply: a run resumes in its folder. You may move that."
            )
    settings = run_settings(folder, pairs)
    trust.check(folder, settings, pairs)
    return conclude(train_in(settings, folder.path, resume=True))
