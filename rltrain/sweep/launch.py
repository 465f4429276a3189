"""Plans a sweep, starts its driver, and ends with an answer.

Follows a sweep on the terminal, and passes on a request to stop.
"""

import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig

from rltrain.config.compose import IGNORED_IN_A_SWEEP, Composer
from rltrain.config.overrides import Request
from rltrain.config.schema import Settings
from rltrain.runs import provenance
from rltrain.runs.folder import RunFolder, claiming, new_folder
from rltrain.support import processes
from rltrain.support.errors import BadInput
from rltrain.support.files import check_room, user_path, writing
from rltrain.support.signals import StopRequest
from rltrain.support.terminal import Terminal, command, number, say, show_table
from rltrain.sweep import plan
from rltrain.sweep import plan as presets
from rltrain.sweep.job import Mailbox, Order, last_words, launcher_name
from rltrain.sweep.study import Study, trial_status, trials

Outcomes = dict[str, list[str]]  # each run's status and error


def watch(
    driver: subprocess.Popen[str], mailbox: Mailbox, out: Path, total: int, stop: StopRequest
) -> Outcomes:
    ended: Outcomes = {}
    warned: set[str] = set()
    told = False
    with closing(Terminal()) as terminal:
        while True:
            with suppress(subprocess.TimeoutExpired):
                driver.wait(0.25)
            is_over = driver.returncode is not None
            if stop() and not told:
                told = True
                mailbox.stop.touch()
                say("Stopping: the live runs are being saved, and no more will start.")
            news = mailbox.read(apart_from=set(ended))
            for name, (status, error) in news.items():
                for message in mailbox.warnings(name):
                    if (kind := _kind(message, out.absolute() / name)) not in warned:
                        warned.add(kind)
                        terminal.warn(f"{name}: {message}")
                if status != "running":
                    ended[name] = [status, error]
                    say(f"[{len(ended)}/{total}] {_ending(RunFolder(out / name), status, error)}")
            live = {name: _share(RunFolder(out / name)) for name in news if name not in ended}
            if is_over:
                return ended | {name: ["unknown", ""] for name in live}  # the driver has died
            shown = [f"{name} {share:.0%}" for name, share in list(live.items())[:3]]
            line = f"{len(ended)}/{total} done, {len(live)} running  {'  '.join(shown)}"
            terminal.show(len(ended) + sum(live.values()), total, line)


def _kind(warning: str, folder: Path) -> str:
    """The same for runs whose warnings differ only in their folders and figures."""
    return re.sub(r"(?<![\w\[])-?\d[\d,.]*(e[-+]?\d+)?", "", warning.replace(str(folder), ""))


def _share(folder: RunFolder) -> float:
    summary = folder.read_summary()
    return min(summary.get("steps", 0) / summary.get("target_steps", 1), 1)


def _ending(folder: RunFolder, status: str, error: str) -> str:
    if status == "failed":
        return f"{folder.path.name} failed: {error}\n  Its log is {folder.log}"
    score = folder.read_summary().get("eval_return")
    return f"{folder.path.name} {status}" + ("" if score is None else f", return {number(score)}")


def show_statuses(out: Path, statuses: dict[str, str]) -> None:
    rows = []
    for name, status in statuses.items():
        summary = RunFolder(out / name).read_summary()
        score = summary.get("eval_return")
        steps = f"{summary.get('steps', 0):,}"
        rows.append([name, status, steps, "" if score is None else number(score)])
    show_table(["Run", "Status", "Steps", "Return"], rows)


DRIVER = "rltrain.sweep.driver"
LOG = "sweep.log"
LAST_SECONDS = 8  # that runs have to close their plants after a second Ctrl-C


def sweep(request: Request, composer: Composer, config: DictConfig) -> int:
    if any(a.lstrip("+").startswith(("hydra.sweep.", "hydra.run.")) for a in request.overrides):
        raise BadInput("rltrain names a sweep's folders itself. Use out=FOLDER.")
    composer.refuse_ignored(config, IGNORED_IN_A_SWEEP)
    arguments = plan.sweep_arguments(config, composer, request.overrides)
    sweeper = config.hydra.sweeper._target_.rpartition(".")[2]
    with ExitStack() as stack:
        if launcher_name(config) == "SlurmLauncher":  # it goes on when the terminal closes
            stack.callback(
                signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN)
            )
        if sweeper == "BasicSweeper":
            return _grid(request, config, plan.grid(composer, arguments))
        if sweeper == "Tuner":
            return _study(request, config, Study(composer, config, arguments))
    raise BadInput(f"{sweeper} is not supported. Use Hydra's basic sweeper, or {plan.TUNE}.")


def _grid(request: Request, config: DictConfig, planned: list[plan.Planned]) -> int:
    launch = _with_launcher(request, config, planned[0].settings.jobs)
    with _folder(request, planned[0].settings, "sweep") as out, StopRequest() as stop:
        planned = plan.place(planned, out)
        todo = [run for run in planned if not plan.is_done(run, out)]
        say(f"Sweep in {out}: {len(todo)} to run, {len(planned) - len(todo)} finished already.")
        say(presets.overview([run.preset for run in planned]))
        runs = [
            Order(run.name, run.overrides, asdict(run.settings), run.preset.description)
            for run in todo
        ]
        statuses = {run.name: "finished" for run in planned} | {
            run.name: "not started" for run in todo
        }
        if todo:
            statuses |= _drive(launch, out, {"runs": runs}, len(todo), stop)
    show_statuses(out, statuses)
    if stop.signal:
        return _stopped(request, out, stop.signal)
    if "finished" in statuses.values():
        from rltrain.report.report import report

        report([out], to=out)
    return int(any(status != "finished" for status in statuses.values()))


def _study(request: Request, config: DictConfig, study: Study) -> int:
    sweeper = config.hydra.sweeper
    launch = _with_launcher(request, config, study.settings.jobs, tuning=True)
    with _folder(request, study.settings, "study") as out, StopRequest() as stop:
        left = max(sweeper.n_trials - study.count_done(out), 0)
        say(f"Study in {out}: {left} of {sweeper.n_trials} trials to run.")
        say(presets.overview(study.presets))
        ended: dict[str, str] = {}
        if left:
            from rltrain.sweep.store import find_study  # Optuna is an extra

            with writing(out / LOG):
                (out / LOG).touch()  # it marks the folder as ours, so it is the first file
            name = find_study(sweeper.storage, sweeper.study_name, out)
            order = {"arguments": study.arguments, "trials": left, "study_name": name}
            ended = _drive(launch, out, order, left * study.seeds, stop)
    runs = (run for trial in trials(out).values() for run in trial)
    show_statuses(out, {run.path.name: trial_status(run) for run in runs} | ended)
    if stop.signal:
        return _stopped(request, out, stop.signal)
    return int(not study.conclude(out) or study.count_done(out) < sweeper.n_trials)


def _with_launcher(
    request: Request, config: DictConfig, jobs: int, tuning: bool = False
) -> Request:
    launcher, added = launcher_name(config), []
    if jobs > 1 and launcher in ("BasicLauncher", "JoblibLauncher"):
        added = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={jobs}"]
        added.append("hydra.launcher.batch_size=1")
    elif jobs > 1 and not tuning:
        raise BadInput(f"jobs= is for local sweeps. {launcher} decides that itself, so drop jobs=.")
    return replace(request, overrides=request.overrides + added)


@contextmanager
def _folder(request: Request, settings: Settings, label: str) -> Iterator[Path]:
    chosen = request.out or settings.out
    out = user_path(chosen) if chosen else new_folder(label)
    with claiming(out, unless_foreign=not (out / LOG).exists()):
        _refuse_changed_code(out)
        yield out


def _refuse_changed_code(out: Path) -> None:
    """A run that failed may go on, since the change is likely to be what mends it."""
    for run in map(RunFolder, sorted(out.iterdir())):
        is_sound = run.checkpoint.exists() and run.read_summary().get("status") != "failed"
        if is_sound and (modules := provenance.changed(run)):
            raise BadInput(
                f"{run.path} was made with another version of {', '.join(modules)}, of which "
                f"{run.code} has a copy. Restore that, or choose another out=."
            )


def _drive(
    request: Request, out: Path, order: dict[str, Any], total: int, stop: StopRequest
) -> dict[str, str]:
    """Returns the status of each run that was started."""
    check_room(out)
    with writing(out):
        mailbox = Mailbox(Path(tempfile.mkdtemp(prefix=".launch-", dir=out.absolute())))
    order |= asdict(request) | {"out": str(out.absolute()), "mailbox": str(mailbox.path)}
    with writing(out / LOG), (out / LOG).open("a") as log:
        driver = processes.start(DRIVER, order, start_new_session=True, stdout=log, stderr=log)
    try:
        ended = watch(driver, mailbox, out, total, stop)
    except KeyboardInterrupt:  # the second one
        mailbox.stop.touch()  # it stays, for the jobs on other machines
        _end_at_once(driver)
        raise
    processes.kill_group(driver.pid)  # a launcher that was cut short may leave idle workers
    if driver.returncode:
        check_room(out)
        reason = last_words(out / LOG) or f"it ended with code {driver.returncode}."
        say(f"The launcher failed: {reason}\n  Its log is {out / LOG}")
    else:
        shutil.rmtree(mailbox.path, ignore_errors=True)
    return {name: status for name, (status, _) in ended.items()}


def _end_at_once(driver: subprocess.Popen[str]) -> None:
    """The runs get the two Ctrl-Cs that make a single run leave, and are killed soon after."""
    family = processes.descendants(driver.pid)
    try:
        processes.kill_group(driver.pid)
        driver.wait()
        for _ in range(2):
            time.sleep(0.1)  # signals that come together may count as one
            for process in family:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGINT)
        psutil.wait_procs(family, LAST_SECONDS)
    finally:
        processes.kill(family)


def _stopped(request: Request, out: Path, number: int) -> int:
    say("Stopped. To go on:")
    say(command("rltrain", "-m", *request.config_flags(), *request.overrides, f"out={out}"))
    return 128 + number
