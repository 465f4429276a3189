"""Starts rltrain's own processes as forks of the test's process, which has imported torch already.

A new interpreter takes two seconds to import what a tiny run needs, and a sweep starts one for each
run. A fork is still a process of its own, with the pipes, folder, group and variables that were
asked for. A test that is marked `fresh_interpreters` gets real ones.
"""

import atexit
import gc
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import partial
from pathlib import Path

# These are the labels of the children that `support.processes.Child` may start as forks. The others
# set up a library at its import, such as a renderer.
FORKED_CHILDREN = ("rltrain.sweep.", "rltrain.control.")


class Popen(subprocess.Popen):
    def __init__(self, args, **options):
        if _is_rltrain(args):
            # `preexec_fn` runs in the child once it is set up, and here it never returns.
            options["preexec_fn"] = partial(_become, args, options)
        super().__init__(args, **options)


def _is_rltrain(args):
    if not isinstance(args, list) or args[0] != sys.executable:
        return False
    words = [str(word) for word in args[1:] if word != "-P"]
    is_child = words[0] == "-c" and words[-1].startswith(FORKED_CHILDREN)
    return is_child or words[:2] == ["-m", "rltrain"]


def _become(args, options):
    """Does what the interpreter would have done with these arguments."""
    code = 1
    try:
        _forget_the_tests(options)
        flag, program, *arguments = (str(word) for word in args[1:] if word != "-P")
        sys.argv = [flag, *arguments]
        if flag == "-m":
            runpy.run_module(program, run_name="__main__")
        else:
            exec(program, {})
        code = 0
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
        finally:
            os._exit(code)


def _forget_the_tests(options):
    """Drops what a new interpreter would not have inherited."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        if descriptor > 2 and descriptor not in options.get("pass_fds", ()):
            os.dup2(nothing, descriptor)  # The number stays taken, since an object still holds it.
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    variables = dict(options.get("env") or os.environ)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    for name, module in list(sys.modules.items()):
        file = Path(vars(module).get("__file__") or "/")
        if file.is_relative_to(tempfile.gettempdir()) and "pytest-" in str(file):
            del sys.modules[name]  # A test wrote that module.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    atexit._clear()
    gc.enable()
