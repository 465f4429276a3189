"""The entry point, which hands the arguments to the module of their command."""

import sys
from collections.abc import Sequence
from importlib import import_module

import rltrain
from rltrain.support import startup
from rltrain.support.errors import BadInput, reporting_errors, suggest


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code. Without `argv`, the process is rltrain's own."""
    if sys.platform == "win32":
        print(f"rltrain: {rltrain._NEEDS_WSL}", file=sys.stderr)
        return BadInput.exit_code
    if argv is None:
        startup.own_the_process()
    arguments = list(sys.argv[1:] if argv is None else argv)
    return reporting_errors(lambda: _dispatch(arguments))


def _dispatch(arguments: list[str]) -> int:
    # These imports are late, so that nothing that Windows lacks comes before its message.
    from rltrain.cli.help import PAGES
    from rltrain.support.signals import raising_signals

    first = arguments[0] if arguments else "--help"
    command = arguments.pop(0) if first in PAGES else "train"
    if first in ("--help", "help") or {"-h", "--help"} & set(arguments):
        print(PAGES[command])
        return 0
    if first == "--version":
        print(f"rltrain {rltrain.__version__}")
        return 0
    is_flag_or_pair = "=" in first or first.startswith(("-", "~"))
    if first not in PAGES and not is_flag_or_pair:
        raise BadInput(f"Unknown command {first}. {suggest(first, PAGES)} Settings are key=value.")
    with raising_signals():
        with startup.importing():
            module = import_module(f"rltrain.cli.{command}")
        return module.main(arguments)
