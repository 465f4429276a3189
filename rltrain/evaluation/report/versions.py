"""Tells apart runs that were made with different versions of the user's source files."""

from collections import defaultdict
from collections.abc import Iterable

Code = dict[str, str] | None  # the sha256 of each module's file; None if the run has not noted it


def edited_modules(codes: Iterable[Code]) -> set[str]:
    """Those of which these runs have used more than one version."""
    versions = defaultdict(set)
    for code in codes:
        for module, checksum in (code or {}).items():
            versions[module].add(checksum)
    return {module for module, checksums in versions.items() if len(checksums) > 1}


def version(code: Code, namesakes: Iterable[Code], edited: set[str]) -> str:
    """Such as motor@1a2b3c4d, or nothing if the run uses none of the `edited` modules.

    `namesakes` are the runs with the same settings, which show what an unknown run has used.
    """
    if code is None:
        return "unknown" if any(edited.intersection(other or {}) for other in namesakes) else ""
    return ",".join(f"{module}@{code[module][:8]}" for module in sorted(edited.intersection(code)))
