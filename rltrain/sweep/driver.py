"""The process that hands a sweep to Hydra's launcher, directly or through the tuner.

It has a session of its own, so that Ctrl-C reaches the command but not the launcher's workers.
"""

import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import HydraContext, RunMode

from rltrain.config import config_file
from rltrain.config.composing.composer import Composer
from rltrain.config.composing.internals import Callbacks
from rltrain.support import processes
from rltrain.support.errors import reporting_errors
from rltrain.sweep.dispatch import Dispatcher
from rltrain.sweep.job import Job, Order, launcher_name, notice_seconds
from rltrain.sweep.mailbox import Mailbox


def main() -> int:
    order = processes.read_order()
    mailbox = Mailbox(Path(order["mailbox"]))
    composer = Composer(order["config_folders"], order["config_name"])
    # As overrides, because a launcher composes each job anew from those.
    folder = QuotedString(config_file.escaped(str(mailbox.path)), Quote.single).with_quotes()
    fixed = [f"hydra.sweep.dir={folder}", "hydra.job.name=rltrain", "hydra.job.chdir=false"]
    fixed += ["hydra/job_logging=none", "hydra.output_subdir=null"]  # a run keeps its own record
    config = composer.compose([*order["overrides"], *fixed], sweep=True)
    config.hydra.mode = RunMode.MULTIRUN
    HydraConfig.instance().set_config(config.copy())
    launcher = launcher_name(config)
    if launcher != "SlurmLauncher":  # a cluster's jobs outlive the command
        processes.when_orphaned(mailbox.stop.touch)
    context = HydraContext(composer.loader, Callbacks(config))
    job = Job(Path(order["out"]), mailbox, Path.cwd(), launcher, notice_seconds(config))
    dispatcher = Dispatcher(config, context, job)
    context.callbacks.on_multirun_start(config=config, config_name=composer.name)
    if "trials" in order:
        from rltrain.sweep.tuning.tuner import Tuner

        tuner = Tuner(composer, config, order["arguments"], order["study_name"], dispatcher)
        tuner.run(order["trials"])
    else:
        dispatcher.run([Order(*run) for run in order["runs"]])
    context.callbacks.on_multirun_end(config=config, config_name=composer.name)
    return 0


if __name__ == "__main__":
    sys.exit(reporting_errors(main))
