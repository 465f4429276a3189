"""rltrain resume."""

from rltrain.cli.arguments import split_run
from rltrain.cli.terminal import conclude
from rltrain.cli.train import run
from rltrain.config.commands import run_settings
from rltrain.errors import BadInput


def main(arguments: list[str]) -> int:
    folder, pairs = split_run("resume", arguments)
    for pair in pairs:
        if pair.partition("=")[0].lstrip("+") in ("out", "jobs"):
            raise BadInput(
                f"{pair} does not apply: a run resumes in its folder. You may move that."
            )
    return conclude(run(run_settings(folder, pairs), folder.path, resume=True))
