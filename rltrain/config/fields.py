"""What a field of the schema says about its key, and ways to walk the schema.

Each field names its resume rule. A key that is added after a release also says what the runs
stored without it did, as in `fixed(earlier=0)`; stored.py fills that in.
"""

from collections.abc import Callable
from dataclasses import Field, field, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, get_args


class Rule(NamedTuple):
    """A range of values: `text` completes "must be ...", and `holds` tests a value."""

    text: str
    holds: Callable[[Any], bool]


def fixed(**earlier: Any) -> Any:
    """The key cannot change during a run."""
    return _field(fixed, **earlier)


def adjustable(**earlier: Any) -> Any:
    """The key may change on resume. That alters training or scoring, so the summary notes it."""
    return _field(adjustable, **earlier)


def ending(**earlier: Any) -> Any:
    """The key may change on resume, and only moves the end of the run."""
    return _field(ending, **earlier)


def operational(**earlier: Any) -> Any:
    """The key says where or how a run is carried out, not which experiment it is."""
    return _field(operational, **earlier)


def _field(resume: Callable[..., Any], *, earlier: Any = ...) -> Any:
    return field(metadata={"resume": resume} | ({} if earlier is ... else {"earlier": earlier}))


def keys(schema: Any) -> list[tuple[str, Field[Any]]]:
    """Every dotted key, with its field."""
    return _keys(schema, "")


@cache
def _keys(schema: Any, prefix: str) -> list[tuple[str, Field[Any]]]:
    found = []
    for entry in fields(schema):
        if not options(entry.type):
            found.append((prefix + entry.name, entry))
        for option in options(entry.type):
            found += _keys(option, f"{prefix}{entry.name}.")
    return found


def options(kind: Any) -> list[Any]:
    """The dataclasses that a section may be. There are none if `kind` is a plain value's type."""
    return [option for option in get_args(kind) or [kind] if is_dataclass(option)]


@cache
def by_name(kind: Any) -> dict[str, Any]:
    """The dataclass for each `name` that a section may have, such as each noise's."""
    return {
        name: option
        for option in options(kind)
        for entry in fields(option)
        if entry.name == "name"
        for name in get_args(entry.type)
    }
