"""The command's process in a sweep: it plans, starts the driver, follows it, and sums up."""

import re
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil
from omegaconf import DictConfig

from rltrain.config.compose import IGNORED_IN_A_STUDY, IGNORED_IN_A_SWEEP, Composer
from rltrain.config.interpolation import resolving
from rltrain.config.overrides import HYDRAS_FOLDERS, Request
from rltrain.config.parse import parse
from rltrain.config.schema import Settings
from rltrain.config.yaml_files import escaped
from rltrain.runs import origin, provenance
from rltrain.runs.folder import RunFolder, claiming, new_folder
from rltrain.runs.status import FAILS_TASK, fails_task
from rltrain.support import processes, search
from rltrain.support.errors import BadInput, FailsTask
from rltrain.support.files import check_room, user_path, writing
from rltrain.support.processes import Child
from rltrain.support.signals import StopRequest
from rltrain.support.terminal import Terminal, command, number, say, show_table
from rltrain.sweep import driver, plan
from rltrain.sweep.job import LOCAL_LAUNCHERS, last_words, launcher_name
from rltrain.sweep.mailbox import Mailbox, News, Order
from rltrain.sweep.study import Study, trial_status, trials

LOG = "sweep.log"
NAMING_KEYS = ("hydra.sweep.", "hydra.job.")  # These keys of Hydra have a say in the folders.
POLL_SECONDS = 0.25  # The terminal is brought up to date this often.
SHOWN_RUNS = 3  # The progress line has room for this many live runs.
LAST_SECONDS = 8  # After a second Ctrl-C, the runs have this long to close their environments.


def sweep(request: Request, composer: Composer, config: DictConfig) -> int:
    """Runs `rltrain -m`, and returns its exit code."""
    if any(argument.lstrip("+").startswith("hydra.run.") for argument in request.overrides):
        raise BadInput("hydra.run.dir is for a single run. In a sweep, use hydra.sweep.dir.")
    composer.refuse_ignored(config, IGNORED_IN_A_SWEEP)
    arguments = plan.sweep_arguments(config, composer, request.overrides)
    sweeper = config.hydra.sweeper._target_.rpartition(".")[2]
    with ExitStack() as stack:
        if launcher_name(config) == "SlurmLauncher":  # The sweep goes on when the terminal closes.
            previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGHUP, previous)
        if sweeper == "BasicSweeper":
            naming = [a for a in request.overrides if a.lstrip("+").startswith(NAMING_KEYS)]
            return _grid(request, config, plan.grid(composer, arguments, naming))
        if sweeper == "Tuner":
            composer.refuse_ignored(config, IGNORED_IN_A_STUDY)
            return _study(request, config, Study(composer, config, arguments))
    raise BadInput(f"{sweeper} is not supported. Use Hydra's basic sweeper, or {plan.TUNE}.")


def _grid(request: Request, config: DictConfig, planned: list[plan.Planned]) -> int:
    launch = _with_launcher(request, config, planned[0].settings.jobs)
    with _folder(planned[0].settings.out, "sweep") as out, StopRequest() as stop:
        planned = plan.place(planned, out)
        todo = [run for run in planned if not plan.is_done(run, out)]
        say(f"Sweep in {out}: {len(todo)} to run, {len(planned) - len(todo)} finished already.")
        say(plan.overview([run.preset for run in planned]))
        orders = [
            Order(run.name, run.overrides, asdict(run.settings), run.preset.description)
            for run in todo
        ]
        statuses = {run.name: "finished" for run in planned}
        statuses |= {run.name: "not started" for run in todo}
        if todo:
            statuses |= _drive(launch, out, orders, len(todo), stop)
    _show_statuses(out, statuses)
    if stop.signal:
        return _stopped(request, out, stop.signal)
    if "finished" in statuses.values():
        from rltrain.report.report import report

        report([out], to=out)
    if any(status != "finished" for status in statuses.values()):
        return 1
    failing = sum(fails_task(RunFolder(out / name).read_summary()) for name in statuses)
    if failing:
        say(f"{failing} of {len(statuses)} runs fail their task. rltrain eval RUN says why.")
    return FailsTask.exit_code if failing else 0


def _study(request: Request, config: DictConfig, study: Study) -> int:
    sweeper = config.hydra.sweeper
    launch = _with_launcher(request, config, study.settings.jobs, tuning=True)
    with resolving(config):
        chosen = config.out
    with _folder(chosen, "study") as out, StopRequest() as stop:
        left = max(sweeper.n_trials - study.count_done(out), 0)
        say(f"Study in {out}: {left} of {sweeper.n_trials} trials to run.")
        say(plan.overview(study.presets))
        ended: dict[str, str] = {}
        if left:
            from rltrain.sweep.store import find_study  # Optuna is an extra.

            with writing(out / LOG):
                (out / LOG).touch()  # The log marks the folder as rltrain's, so it comes first.
            name = find_study(sweeper.storage, sweeper.study_name, out)
            search = driver.Search(arguments=study.arguments, study_name=name, trials=left)
            ended = _drive(launch, out, search, left * study.seeds, stop)
    runs = (run for trial in trials(out).values() for run in trial)
    _show_statuses(out, {run.path.name: trial_status(run) for run in runs} | ended)
    if stop.signal:
        return _stopped(request, out, stop.signal)
    code = study.conclude(out)
    return 1 if study.count_done(out) < sweeper.n_trials else code


def _with_launcher(
    request: Request, config: DictConfig, jobs: int, tuning: bool = False
) -> Request:
    """Returns the request, with the launcher that runs `jobs` at a time on this machine."""
    launcher = launcher_name(config)
    added = []
    if jobs > 1 and launcher in LOCAL_LAUNCHERS:
        added = [
            "hydra/launcher=joblib",
            f"hydra.launcher.n_jobs={jobs}",
            "hydra.launcher.batch_size=1",
        ]
    elif jobs > 1 and not tuning:
        raise BadInput(f"jobs= is for local sweeps. {launcher} decides that itself, so drop jobs=.")
    return replace(request, overrides=request.overrides + added)


@contextmanager
def _folder(chosen: str | None, label: str) -> Iterator[Path]:
    """Claims the sweep's folder."""
    out = user_path(chosen) if chosen else new_folder(label)
    with claiming(out, unless_foreign=not (out / LOG).exists()):
        _refuse_changed_code(out)
        yield out


def _refuse_changed_code(out: Path) -> None:
    """A run that failed may go on, since the change is likely to be what mends it."""
    for run in plan.runs_in(out).values():
        if not run.checkpoint.exists() or run.read_summary().get("status") == "failed":
            continue
        modules = provenance.changed(run, parse(Settings, run.read_config()))
        modules += [file.name for file in origin.edited_data(run)]
        if modules:
            raise BadInput(
                f"{run.path} was made with another version of {', '.join(modules)}, of which "
                f"{run.code} has a copy. Restore that, or choose another out=."
            )


def _drive(
    request: Request, out: Path, work: list[Order] | driver.Search, total: int, stop: StopRequest
) -> dict[str, str]:
    """Has the driver do the `work`, of `total` runs. Returns the status of each that began."""
    check_room(out)
    search.use_task_folder(None)  # The runs must not inherit the folder of the last task checked.
    with writing(out):
        mailbox = Mailbox(Path(tempfile.mkdtemp(prefix=".launch-", dir=out.absolute())))
    with writing(out / LOG), (out / LOG).open("a") as log:
        # In a session of its own, the launcher and its workers get no signal from the terminal.
        arguments = (request, out.absolute(), mailbox, work)
        child = Child(driver.main, *arguments, output=log, own_session=True)
    try:
        statuses = _follow(child, mailbox, out, total, stop)
    except KeyboardInterrupt:  # Only a second Ctrl-C raises.
        mailbox.stop.touch()  # The mailbox stays, for the jobs on other machines.
        _end_at_once(child)
        raise
    child.close()  # This also kills the idle workers of a launcher that was cut short.
    code = child.wait(0)
    if code:
        check_room(out)
        reason = last_words(out / LOG) or f"it ended with code {code}."
        say(f"The launcher failed: {reason}\n  Its log is {out / LOG}")
    else:
        shutil.rmtree(mailbox.path, ignore_errors=True)
    return statuses


def _follow(
    child: Child, mailbox: Mailbox, out: Path, total: int, stop: StopRequest
) -> dict[str, str]:
    """Shows the runs' news, and passes on a request to stop, until the driver has ended."""
    ended: dict[str, str] = {}
    warned: set[str] = set()
    is_stopping = False
    with closing(Terminal()) as terminal:
        while True:
            is_over = child.wait(POLL_SECONDS) is not None
            if stop() and not is_stopping:
                is_stopping = True
                mailbox.stop.touch()
                say("Stopping: the live runs are being saved, and no more will start.")
            live = {}
            for name, news in mailbox.read(apart_from=ended).items():
                for message in mailbox.warnings(name):
                    kind = _kind(message, out.absolute() / name)
                    if kind not in warned:
                        warned.add(kind)
                        terminal.warn(f"{name}: {message}")
                if news.status == "running":
                    live[name] = _share_done(RunFolder(out / name))
                else:
                    ended[name] = news.status
                    say(f"[{len(ended)}/{total}] {_ending(name, RunFolder(out / name), news)}")
            if is_over:  # A run can only be live now if the driver has died.
                return ended | dict.fromkeys(live, "unknown")
            shown = [f"{name} {share:.0%}" for name, share in list(live.items())[:SHOWN_RUNS]]
            line = f"{len(ended)}/{total} done, {len(live)} running  {'  '.join(shown)}"
            terminal.show(len(ended) + sum(live.values()), total, line)


def _kind(warning: str, folder: Path) -> str:
    """Returns the warning without its folder and figures, so that a sweep shows it only once."""
    return re.sub(r"(?<![\w\[])-?\d[\d,.]*(e[-+]?\d+)?", "", warning.replace(str(folder), ""))


def _share_done(folder: RunFolder) -> float:
    summary = folder.read_summary()
    return min(summary.get("steps", 0) / summary.get("target_steps", 1), 1)


def _ending(name: str, folder: RunFolder, news: News) -> str:
    """Says how a run has ended."""
    if news.status == "failed":
        return f"{name} failed: {news.error}\n  Its log is {folder.log}"
    summary = folder.read_summary()
    status = FAILS_TASK if fails_task(summary) else news.status
    score = summary.get("eval_return")
    if score is None:
        return f"{name} {status}"
    return f"{name} {status}, return {number(score)}"


def _end_at_once(child: Child) -> None:
    """Gives the runs the two Ctrl-Cs that make a single run leave, and kills them soon after."""
    family = processes.descendants(child.pid)
    try:
        child.kill()
        child.close()
        for _ in range(2):
            time.sleep(0.1)  # Signals that come together may count as one.
            for process in family:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGINT)
        processes.await_end(family, LAST_SECONDS)
    finally:
        processes.kill(family)


def _show_statuses(out: Path, statuses: dict[str, str]) -> None:
    rows = []
    for name, status in statuses.items():
        summary = RunFolder(out / name).read_summary()
        score = summary.get("eval_return")
        steps = f"{summary.get('steps', 0):,}"
        rows.append(
            [
                name,
                FAILS_TASK if fails_task(summary) else status,
                steps,
                "" if score is None else number(score),
            ]
        )
    show_table(["Run", "Status", "Steps", "Return"], rows)


def _stopped(request: Request, out: Path, signal_number: int) -> int:
    """Prints the command that goes on, and returns the exit code."""
    say("Stopped. To go on:")
    arguments = request.overrides
    given = [a for a in arguments if a.lstrip("+").startswith(("out=", *HYDRAS_FOLDERS))]
    # An interpolated folder may name each run too, so it stays unless the clock has a part in it.
    if not any("${" in argument and "${now" not in argument for argument in given):
        arguments = [*(a for a in arguments if a not in given), f"out={escaped(str(out))}"]
    say(command("rltrain", "-m", *request.config_flags(), *arguments))
    return 128 + signal_number
