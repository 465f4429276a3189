"""Tells the user's own source files from Python's, rltrain's and those of installed packages."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path

from rltrain.support.imports import search_current_folder

LIBRARIES = Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]


def own_file(module: str) -> Path | None:
    """The module's file, if it is one of the user's. Nothing is imported to find it."""
    search_current_folder()
    top, *rest = module.split(".")
    try:
        spec = find_spec(top) if top.isidentifier() else None
    except ValueError:  # a script, or a module that was made in memory
        return None
    if spec is None:
        return None
    candidates = [] if rest or not spec.has_location else [Path(str(spec.origin))]
    for folder in spec.submodule_search_locations or ():
        candidates += [Path(folder, *rest, "__init__.py"), Path(folder, *rest).with_suffix(".py")]
    file = next((file.resolve() for file in candidates if file.is_file()), None)
    if file is None or {"site-packages", "dist-packages"} & set(file.parts):
        return None
    return None if any(map(file.is_relative_to, LIBRARIES)) else file


def with_imports(modules: Iterable[str]) -> dict[str, Path]:
    """The user's files among these modules, their packages, and all that those import."""
    found: dict[str, Path] = {}
    todo, seen = list(modules), {"", "__main__", *sys.stdlib_module_names}
    while todo:
        if (module := todo.pop()) in seen:
            continue
        seen.add(module)
        todo.append(module.rpartition(".")[0])
        if (file := own_file(module)) and file.suffix == ".py":
            found[module] = file
            todo += _imported_by(module, file)
    return dict(sorted(found.items()))


def _imported_by(module: str, file: Path) -> Iterator[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with suppress(SyntaxError, ImportError):  # in a file that is only imported on some condition
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in node.names)
