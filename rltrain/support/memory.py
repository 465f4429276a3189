"""Finds out how much more memory this process may take."""

import platform
import re
import resource
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from rltrain.support.errors import BadInput

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# Versions 2 and 1 of cgroups each have a folder, a file of the limit, and a file of what is in use.
VERSIONS = (
    ("", "memory.max", "memory.current"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def require(needs: Mapping[str, int], claims: Path | None = None) -> None:
    """Refuses what will not fit on this machine. Each key names a part in bytes, and its remedy."""
    refuse_above(free_memory(sum(needs.values()), claims), needs, "this machine")


def refuse_above(free: int, needs: Mapping[str, int], where: str) -> None:
    needed = sum(needs.values())
    if needed > free:
        raise BadInput(
            f"This run needs {needed / 2**30:,.1f} GiB of memory, and {where} has "
            f"{max(free, 0) / 2**30:,.1f} GiB free for it. Most of the need is for "
            f"{max(needs, key=needs.__getitem__)}"
        )


def free_memory(wanted: int = 0, claims: Path | None = None) -> int:
    """Returns the free bytes, within `ulimit -v` and the limit of a container or cluster job.

    Memory that a process has allocated but not yet filled looks free. So processes that share a
    folder of `claims` note there how large they will grow, if what they have `wanted` fits.
    """
    me = psutil.Process()
    free = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    own = free if limit == resource.RLIM_INFINITY else limit - me.memory_info().vms
    if claims:
        with FileLock(claims / f"{platform.node()}.memory-lock"):
            free -= sum(_still_to_come(claims))
            if wanted <= min(free, own):
                claim = claims / f"{platform.node()}.{me.pid}.memory"
                claim.write_text(str(me.memory_info().rss + wanted))
    return min(free, own)


def _still_to_come(claims: Path) -> Iterator[int]:
    """Yields how much each process that has made a claim has yet to grow."""
    for claim in claims.glob(f"{platform.node()}.*.memory"):
        with suppress(psutil.Error, ValueError):  # The process has ended.
            pid = int(claim.stem.rpartition(".")[2])
            size = psutil.Process(pid).memory_info().rss
            yield max(int(claim.read_text()) - size, 0)


def _room_in_cgroups() -> Iterator[int]:
    """Yields the free bytes of each cgroup with a limit that this process is in or under."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for group in {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}:
        for level in (group, *group.parents):
            for root, limit, used in VERSIONS:
                folder = CGROUPS / root / level
                with suppress(OSError, ValueError):  # The cgroup has no limit.
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield room + _cached(folder)


def _cached(cgroup: Path) -> int:
    """Returns the bytes of cached files, which count as used but are dropped when needed."""
    found = re.findall(r"(\w*active_file) (\d+)", (cgroup / "memory.stat").read_text())
    # Version 1 repeats each figure as a total with the cgroups below, which replaces the first.
    sizes = {name.removeprefix("total_"): int(size) for name, size in found}
    return sum(sizes.values())
