"""Decides which file a module's name means, so that two files with one name never meet.

A name is looked for in these folders, and then wherever Python looks:

    a task file's plant    beside the task file, then in the current folder
    any other name         in the current folder, then beside the task file

For the names in a stored run's settings, the run's own folders take the current folder's place.
The folder in which a name is found comes first for all that its module imports.

Python keeps one module for each name. So the modules that are loaded here are forgotten when a name
comes to mean another file, and when the command ends. A module that the calling program has
imported is used as it is, or is set aside for as long as its name means another file.
"""

import importlib
import json
import math
import os
import sys
import sysconfig
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from traceback import walk_stack
from types import ModuleType
from typing import Any

from rltrain.support.files import user_path

VARIABLE = "RLTRAIN_PLACES"  # This hands the places to child processes, whoever starts them.
ENV_KEYS = ("env", "plant", "output", "env.plant", "env.output")  # These name the environment.
# The files of Python and of rltrain are not the user's, wherever they are installed.
LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


@dataclass(frozen=True)
class Places:
    """Where a command looks for the user's files. It holds only what JSON can."""

    home: str = "."  # The command was given in this folder. A simulator may change directory.
    started: float = math.inf  # The command was given at this time.
    # The calling program has imported these top-level modules from these folders.
    callers: dict[str, str] = field(default_factory=dict)
    run: str | None = None  # The command works on this stored run, which the rest is about.
    folders: Sequence[str] = ()  # These hold the run's modules now.
    paths: dict[str, str] = field(default_factory=dict)  # Its settings' paths lead here now.
    typed: Sequence[str] = ()  # These keys come from the command line, and not from the run.


class _Entry(str):
    """An entry of `sys.path` that was added here."""


@dataclass
class _State:
    """What has been done to Python's import system, and must be undone."""

    places: Places
    callers_path: set[Path] | None = None  # This is `sys.path` as the running command found it.
    task_folder: Path | None = None
    folders: list[Path] = field(default_factory=list)  # These come first in `sys.path` now.
    env_folders: list[Path] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)  # These top-level modules were loaded here.
    set_aside: dict[str, ModuleType] = field(default_factory=dict)
    # The loaded modules have registered these ids with Gymnasium, in place of these specs.
    registered: dict[str, Any] = field(default_factory=dict)
    # The loaded modules have opened these files. A value says whether it was only ever read.
    opened: dict[str, bool] = field(default_factory=dict)


_inherited = Places(**json.loads(os.environ.get(VARIABLE, "{}")))
_state = _State(_inherited)


@contextmanager
def command(inherit: bool = False) -> Iterator[None]:
    """Loads the user's code afresh, and afterwards leaves the import system as it was.

    With `inherit`, the work is part of the command that has started this process.
    """
    if _state.callers_path is not None:  # This is part of a command that is running.
        yield
        return
    reset()
    _state.opened.clear()
    _state.callers_path = {Path(entry).resolve() for entry in sys.path}
    if inherit and _inherited != Places():
        use(_inherited)
    else:
        use(Places(home=str(Path.cwd()), started=time.time()))
    try:
        yield
    finally:
        reset()
        _state.callers_path = None
        use(_inherited)


def places() -> Places:
    return _state.places


def use(new: Places) -> None:
    _state.places = new
    os.environ[VARIABLE] = json.dumps(asdict(new))
    if new == Places():
        del os.environ[VARIABLE]


def located(path: str) -> Path:
    """Returns where a path in the settings leads. That of a stored run counts from its project."""
    return user_path(_state.places.paths.get(path, path))


def use_task_folder(folder: Path | None) -> None:
    """Makes this the task file's folder. None is for a problem that has no task file."""
    if folder:
        folder = Path(_state.places.home, folder).resolve()
    if folder != _state.task_folder:
        reset()
        _state.task_folder = folder


def is_stored(key: str) -> bool:
    """Returns whether this key's value comes from a stored run."""
    keys = ENV_KEYS if key in ENV_KEYS else (key,)
    return bool(_state.places.run) and not set(keys) & set(_state.places.typed)


def folders_for(module: str, key: str) -> list[Path]:
    """Returns the folders to search, in order, for the module that this key names."""
    home = Path(_state.places.home).resolve()
    of_run = [Path(folder) for folder in _state.places.folders]
    of_task = [_state.task_folder] if _state.task_folder else []
    top = module.partition(".")[0]
    if of_task and key in ENV_KEYS:
        folders = [*of_task, *(of_run if is_stored(key) else [home])]
    elif is_stored(key):
        folders = [*of_run, *of_task]
    else:
        folders = [*_callers_folder(top), home, *of_task, *of_run]
    roots = [root_of(top, file) for file in files_of(top, folders) if is_own(file)]
    return list(dict.fromkeys([*roots, *folders]))


def load(module: str, key: str) -> ModuleType:
    """Imports the module that this key names."""
    folders = folders_for(module, key)
    if key in ENV_KEYS:
        _state.env_folders = folders
    _arrange(folders)
    try:
        return importlib.import_module(module)
    finally:
        if _state.env_folders:  # The environment may import more while it runs.
            _arrange(_state.env_folders)


def files_of(module: str, folders: Sequence[Path]) -> list[Path]:
    """Returns the files that importing the module would run, its packages' first.

    Nothing is imported to find them. The list is empty if there is no such module.
    """
    top = module.partition(".")[0]
    callers = _callers_module(top)
    if callers and not _is_shadowed(top, callers, folders):
        spec = getattr(callers, "__spec__", None)
    else:
        path = [*map(str, folders), *(entry for entry in sys.path if type(entry) is not _Entry)]
        # An editable installation may have a finder of its own.
        others = [finder for finder in sys.meta_path if finder not in (_Finder, PathFinder)]
        spec = PathFinder.find_spec(top, path)
        spec = spec or next(filter(None, (other.find_spec(top, None) for other in others)), None)
    return _files_below(spec, module)


def file_of(module: str, folders: Sequence[Path]) -> Path | None:
    """Returns the module's file, if it is one of the user's."""
    files = files_of(module, folders)
    return files[-1] if files and is_own(files[-1]) and files[-1].is_file() else None


def is_own(path: Path) -> bool:
    """Returns whether a file is the user's, and not part of a library."""
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not any(map(path.is_relative_to, LIBRARIES))


def root_of(module: str, file: Path) -> Path:
    """Returns the folder from which this file is imported as this module."""
    return file.parents[module.count(".") + file.name.startswith("__init__.")]


def source_of(module: str, file: Path) -> bytes:
    """Returns the source that is in use, which is not the file's if that was edited later."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if not (spec and isinstance(spec.loader, SourceFileLoader) and _file(spec) == file):
        return file.read_bytes()
    if spec.loader_state is None:  # The calling program has imported it. A reload makes a new spec.
        spec.loader_state = file.read_bytes()
    return spec.loader_state


def data_files() -> list[Path]:
    """Returns the files, other than modules, that the user's code has read and never written."""
    files = (Path(name) for name, is_only_read in list(_state.opened.items()) if is_only_read)
    return [file for file in files if file.suffix not in (".py", ".pyc") and file.is_file()]


@cache
def _watch_opening() -> None:
    """Notes from now on which files the loaded modules open. Python cannot remove such a hook."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _state.loaded or isinstance(arguments[0], int):
            return
        callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
        if _under(_state.loaded, filter(None, callers)):
            name = os.path.realpath(os.fsdecode(arguments[0]))
            is_read = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            _state.opened[name] = is_read and _state.opened.get(name, True)

    sys.addaudithook(note)


def _files_below(spec: ModuleSpec | None, module: str) -> list[Path]:
    """Follows a dotted name from its top-level spec. A namespace package counts as its folder."""
    specs = [spec]
    for part in module.split(".")[1:]:
        inside = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, inside)
        specs.append(spec)
    if spec is None:
        return []
    return [file for file in map(_file, specs) if file]


def _file(spec: ModuleSpec | None) -> Path | None:
    if spec and spec.has_location:
        file = Path(str(spec.origin))
        return file.parent.resolve() / file.name  # A linked file's siblings lie beside the link.
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]).resolve() if folders else None


def _callers_module(top: str) -> ModuleType | None:
    """Returns the top-level module of this name that was not loaded here, if there is one."""
    if top in _state.set_aside:
        return _state.set_aside[top]
    return None if top in _state.loaded else sys.modules.get(top)


def _callers_folder(top: str) -> list[Path]:
    """Returns the folder, if any, from which the calling program has imported a file of its own."""
    known = _state.places.callers
    file = _file(getattr(_callers_module(top), "__spec__", None))
    if not (file and is_own(file)):
        return [Path(known[top])] if top in known else []
    root = root_of(top, file)
    if _state.callers_path is not None:
        use(replace(_state.places, callers=known | {top: str(root)}))
    return [root]


def _is_shadowed(name: str, module: ModuleType, folders: Iterable[Path]) -> bool:
    """Returns whether the module is the user's, and these folders have another of its name."""
    file = _file(getattr(module, "__spec__", None))
    if name == "__main__" or not (file and is_own(file)):
        return False
    spec = PathFinder.find_spec(name.partition(".")[0], [str(folder) for folder in folders])
    found = _files_below(spec, name)
    if not found or found[-1].resolve() == file.resolve():
        return False
    return found[-1].is_file() or file.is_dir()  # A mere folder never hides a file.


def _under(tops: set[str], names: Iterable[str]) -> list[str]:
    """Returns the names that are these top-level modules or parts of them."""
    return [name for name in names if name.partition(".")[0] in tops] if tops else []


def _arrange(folders: list[Path]) -> None:
    """Puts these folders first, and takes out the modules whose names then mean other files."""
    first = [_Entry(folder) for folder in folders]
    if folders == _state.folders and sys.path[: len(first)] == first:
        return
    _state.folders = folders
    usual = [entry for entry in sys.path if type(entry) is not _Entry]
    # Code from the earlier folders may import more while it runs, so those come last.
    last = [entry for entry in sys.path if type(entry) is _Entry and entry not in first]
    sys.path[:] = [*first, *usual, *last]
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)

    ours = _under(_state.loaded, list(sys.modules))
    if any(_is_shadowed(name, sys.modules[name], folders) for name in ours):
        _forget()  # They all go, since any of them may hold parts of the one that is shadowed.
    _put_back()
    names = {path.name.partition(".")[0] for folder in folders for path in folder.glob("*")}
    shadowed = {
        name.partition(".")[0]
        for name in _under(names - _state.loaded, list(sys.modules))
        if _is_shadowed(name, sys.modules[name], folders)
    }
    for name in _under(shadowed, list(sys.modules)):
        _state.set_aside[name] = sys.modules.pop(name)


def _forget() -> None:
    """Unloads the modules that were loaded here, with the ids that they have registered."""
    for name in _under(_state.loaded, list(sys.modules)):
        del sys.modules[name]
    _state.loaded.clear()
    for env_id, earlier in _state.registered.items():
        _registry().pop(env_id, None)
        if earlier:
            _registry()[env_id] = earlier
    _state.registered.clear()


def _put_back() -> None:
    """Gives the calling program's modules their names again, where those are free."""
    for name in list(_state.set_aside):
        if name.partition(".")[0] not in _state.loaded:
            sys.modules[name] = _state.set_aside.pop(name)


def reset() -> None:
    """Undoes all that has been done to the import system."""
    _forget()
    _put_back()
    sys.path[:] = [entry for entry in sys.path if not _is_added(entry)]
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    _state.task_folder = None
    _state.folders = []
    _state.env_folders = []
    importlib.invalidate_caches()


def _is_added(entry: str | Path) -> bool:
    """Returns whether this command, or the user's code in it, has put the folder on `sys.path`."""
    if type(entry) is _Entry:
        return True
    folder = Path(entry).resolve()
    is_new = _state.callers_path is not None and folder not in _state.callers_path
    return is_new and is_own(folder)


def _registry() -> dict[str, Any]:
    return importlib.import_module("gymnasium").registry


class _Finder:
    """Finds modules as Python does, and notes those that come from the command's folders."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if target or (name != top and top not in _state.loaded):
            return None
        spec = PathFinder.find_spec(name, path)
        file = _file(spec)
        if not (spec and file and is_own(file)):
            return spec
        root = root_of(name, file)
        if top in _state.loaded or root in _state.folders or _is_added(root):
            _state.loaded.add(top)
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, str(spec.origin))
                spec.loader_state = file.read_bytes()
        return spec


class _Loader(SourceFileLoader):
    """Loads one of the user's modules."""

    def path_stats(self, path: str) -> dict[str, Any]:
        """Ties cached bytecode to the source, since a time in seconds can miss a quick edit."""
        source = self.get_data(path)
        return {"mtime": zlib.crc32(source), "size": len(source)}

    def exec_module(self, module: ModuleType) -> None:
        _watch_opening()
        registry = _registry()
        before = dict(registry)
        try:
            super().exec_module(module)
        finally:
            for env_id, spec in registry.items():
                # A library that the module imports stays loaded, and so its ids must stay too.
                if spec is not before.get(env_id) and _is_loaded_here(spec):
                    _state.registered.setdefault(env_id, before.get(env_id))


def _is_loaded_here(spec: Any) -> bool:
    """Returns whether an id's environment is defined in a module that was loaded here."""
    creator = spec.entry_point or spec.vector_entry_point
    module = creator if isinstance(creator, str) else getattr(creator, "__module__", "")
    return module.replace(":", ".").partition(".")[0] in _state.loaded
