"""`rltrain report`: compares the runs in some folders."""

from rltrain.cli.arguments import split_paths
from rltrain.config.commands import ReportCommand
from rltrain.config.overrides import command_settings
from rltrain.report.report import files_in, report
from rltrain.support.errors import BadInput
from rltrain.support.files import refuse_to_overwrite, user_path


def main(arguments: list[str]) -> int:
    folders, pairs = split_paths(arguments)
    options = command_settings("report", ReportCommand, pairs)
    if not folders:
        raise BadInput("Give the folders that hold the runs: rltrain report FOLDER...")
    to = user_path(options.to) if options.to else folders[0]
    refuse_to_overwrite(files_in(to))
    report(folders, to, options)
    return 0
