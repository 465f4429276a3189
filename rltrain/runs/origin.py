"""Remembers where a run's code and task file lie, and finds them again from any folder.

code/origin.json names the run's own folder, and each folder that held the user's files, with a
fingerprint of each file. Such a folder is looked for where it lay relative to the run, which finds
a project that has moved with its runs, and where it was, which serves a run that has moved alone.

A run that lacks the record, or whose folders are gone, is served from the current folder.
"""

import json
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rltrain.config.names import ONLOOKERS, module_names, names_code
from rltrain.config.parse import parse_value
from rltrain.config.problems import BUILT_IN, problem_of
from rltrain.config.schema import Env, Settings
from rltrain.config.stored import dotted, refuse_later
from rltrain.runs import provenance
from rltrain.runs.folder import RunFolder
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.files import make_folder, replacing, write_text

FORMAT = 1
RECORD = "origin.json"
TASK_COPY = "task.yaml"
FINGERPRINT_BYTES = 2**20  # A log may be vast, and its size and start tell it from a namesake.
NEVER_STORED = ("baseline", "controller")  # Only a command line has these keys.
# Each of these keys of a command line replaces the stored path under the other key.
PATH_KEYS = {
    "env": "env.id",
    "data.path": "data.path",
    "eval.baseline": "eval.baseline",
    "baseline": "eval.baseline",
}

Files = dict[str, str]  # This maps a file's path inside a folder to its fingerprint.


class Record(NamedTuple):
    """The contents of origin.json. Each path is absolute, as it was when the run last trained."""

    run: str
    folders: dict[str, Files]  # They are in the order in which they were searched.
    paths: dict[str, str]  # Each path in the settings led here.
    data: list[str]  # The user's code read these files, which `folders` has too.


def keep(folder: RunFolder, settings: Settings, modules: dict[str, Path], is_new: bool) -> None:
    """Records where the run's files are now. `modules` are the user's that training runs."""
    problem = problem_of(settings.env)
    by_key = provenance.files_by_key(settings)
    onlookers = {name: file for key in ONLOOKERS for name, file in by_key[key].items()}
    files = [(search.root_of(name, file), file) for name, file in (onlookers | modules).items()]
    roots = [root for root, _ in files]
    data = []
    for file in search.data_files():
        root = next(filter(file.is_relative_to, roots), None)
        if root and search.is_own(file):
            files.append((root, file))
            data.append(str(file))
    paths = {name: _absolute(search.located(name)) for name in _paths_in(settings)}
    files += [(path.parent, path) for path in paths.values()]
    plant_file = problem.plant_file()
    if plant_file:
        files.append((paths[settings.env.id].parent, _absolute(plant_file)))
    if not files and not any(module_names(settings).values()):
        return

    order = [Path(entry).resolve() for entry in (search.places().home, *sys.path)]
    order = [*map(Path, search.places().folders), *order, *(root for root, _ in files)]
    folders: dict[str, Files] = {}
    for root, file in sorted(files, key=lambda pair: order.index(pair[0])):
        folders.setdefault(str(root), {})[os.path.relpath(file, root)] = _fingerprint(file)
    record = Record(
        run=str(folder.path.resolve()),
        folders=folders,
        paths={name: str(path) for name, path in paths.items()},
        data=data,
    )
    make_folder(folder.code, "out")
    write_text(folder.code / RECORD, json.dumps({"format": FORMAT} | record._asdict(), indent=2))
    task_file = problem.task_file()
    if is_new and task_file:
        _copy_task(task_file, folder)


def _paths_in(settings: Settings) -> Iterator[str]:
    """Yields the settings that are paths, as they were typed."""
    baseline = settings.eval.baseline
    if problem_of(settings.env).folder():
        yield settings.env.id
    if settings.data.path and search.located(settings.data.path).exists():
        yield settings.data.path
    if baseline and baseline not in BUILT_IN and not names_code(baseline):
        yield baseline


def _copy_task(file: Path, folder: RunFolder) -> None:
    """Keeps the task file as it was when the run's settings were read from it, if that is known."""
    places = search.places()
    if places.run and search.is_stored("env"):  # The command repeats that run's config.yaml.
        file = RunFolder(Path(places.run)).code / TASK_COPY
    if file.is_file() and file.stat().st_mtime <= places.started:
        with replacing(folder.code / TASK_COPY) as partial:
            partial.write_bytes(file.read_bytes())


def follow(folder: RunFolder, arguments: Sequence[str] = ()) -> None:
    """Makes the names in the run's settings mean the run's files, but for those in `arguments`."""
    typed = typed_keys(arguments)
    config = folder.read_config()
    before = search.places()
    home = str(Path(before.home).resolve())
    folders = [home]
    paths = {}
    record = _read(folder)
    if record:
        found = _find(folder, record)
        folders = _module_folders(record, found, home)
        for name, path in record.paths.items():
            parent, file = os.path.split(path)
            if parent in found:
                paths[name] = str(found[parent] / file)
    for key in typed & PATH_KEYS.keys():  # A path that is typed counts from the current folder.
        paths.pop(dotted(config)[PATH_KEYS[key]], None)

    run = str(folder.path.resolve())
    typed_now = [*typed, *NEVER_STORED]
    search.use(replace(before, run=run, folders=folders, paths=paths, typed=typed_now))
    if "env" not in typed:
        if folders != before.folders:  # The command may have worked on another project's run.
            search.reset()
        problem_of(parse_value(Env, config["env"], "env")).enter()


def _module_folders(record: Record, found: dict[str, Path], home: str) -> list[str]:
    """Returns the folders that hold the run's modules, and then `home` if any module is lost."""
    folders = []
    is_whole = True
    for old, files in record.folders.items():
        modules = [name for name in files if name.endswith(".py")]
        if modules and old in found:
            folders.append(str(found[old]))
        is_whole &= all(old in found and (found[old] / name).exists() for name in modules)
    return folders if is_whole else [*folders, home]


@contextmanager
def visiting(folder: RunFolder) -> Iterator[None]:
    """Follows a second run for a while, to load its networks. The problem stays the first's."""
    before = search.places()
    try:
        follow(folder, ["env="])
        yield
    finally:
        search.use(before)


def typed_keys(arguments: Sequence[str]) -> set[str]:
    """Returns the keys that the arguments set. Naming a key's class or id counts as that key."""
    keys = {argument.lstrip("+").partition("=")[0] for argument in arguments}
    return keys | {key.removesuffix("._target_").removesuffix(".id") for key in keys}


def is_in_place(folder: RunFolder, file: Path) -> bool:
    """Returns whether the file is the one that the run was made with, be it edited or not."""
    record = _read(folder)
    if record is None:
        # A run without a record was made where it lies, or found its code through PYTHONPATH.
        home = Path(search.places().home).resolve()
        task_folder = problem_of(parse_value(Env, folder.read_config()["env"], "env")).folder()
        searched = [home, *([task_folder.resolve()] if task_folder else [])]
        is_nearby = any(map(_absolute(file).is_relative_to, searched))
        return not is_nearby or any(map(folder.path.resolve().is_relative_to, searched))
    found = _find(folder, record)
    known = (new / name for old, new in found.items() for name in record.folders[old])
    return file.resolve() in (path.resolve() for path in known)


def edited_data(folder: RunFolder) -> list[Path]:
    """Returns the data files that the run's code read, and that have other contents now."""
    record = _read(folder)
    if record is None or not record.data:
        return []
    return [
        place / name
        for old, place in _find(folder, record).items()
        for name, fingerprint in record.folders[old].items()
        if str(Path(old, name)) in record.data and _fingerprint(place / name) != fingerprint
    ]


def _read(folder: RunFolder) -> Record | None:
    file = folder.code / RECORD
    if not file.is_file():
        return None
    try:
        content = json.loads(file.read_bytes())
        refuse_later(content["format"], FORMAT, file)
        record = Record(
            run=content["run"],
            folders={old: dict(files.items()) for old, files in content["folders"].items()},
            paths=dict(content["paths"].items()),
            data=list(content["data"]),
        )
        for path in (record.run, *record.folders, *record.paths.values()):
            if not Path(path).is_absolute() or "\0" in path:
                raise ValueError(f"{path!r} is not an absolute path")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{file} is damaged ({error}). Delete it, and work from the folder where the run began."
        ) from None
    return record


def _find(folder: RunFolder, record: Record) -> dict[str, Path]:
    """Returns where each recorded folder is now, and leaves out those that are gone."""
    here = folder.path.resolve()
    # If the run is still where it was, then this is that run or a copy of it.
    is_copy = RunFolder(Path(record.run)).holds_run()
    arrived = (folder.code / RECORD).stat().st_ctime

    def strangeness(place: Path, files: Files) -> int:
        """Counts the files that differ, but not those that were edited in a copied project."""
        others = [place / name for name in files if _fingerprint(place / name) != files[name]]
        if is_copy:
            return sum(not file.exists() or file.stat().st_ctime < arrived for file in others)
        return len(others)

    found = {}
    for old, files in record.folders.items():
        both = [(here / os.path.relpath(old, record.run)).resolve(), Path(old).resolve()]
        places = [place for place in both if any((place / name).exists() for name in files)]
        if any(name.endswith(".py") for name in files):
            places = [place for place in places if _may_hold_code(place, folder)]
        if places:
            counts = [strangeness(place, files) for place in places]
            found[old] = places[counts.index(min(counts))]
    return found


def _may_hold_code(place: Path, folder: RunFolder) -> bool:
    """A record may come from anyone, so it must not make a run's own files importable."""
    in_a_run = any(RunFolder(path).holds_run() for path in (place, *place.parents))
    is_package = folder.path.resolve().parent == place and any(folder.path.glob("__init__.*"))
    return search.is_own(place) and not in_a_run and not is_package


def _fingerprint(file: Path) -> str:
    if not file.is_file():
        return "folder" if file.is_dir() else "missing"
    with file.open("rb") as stream:
        return f"{file.stat().st_size}-{zlib.crc32(stream.read(FINGERPRINT_BYTES)):08x}"


def _absolute(path: Path) -> Path:
    """A link is not followed at the end, since a task's plant lies beside the link."""
    return Path(search.places().home, path).parent.resolve() / path.name
