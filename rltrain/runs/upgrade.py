"""Brings what an earlier rltrain stored to today's format. Every reader goes through here.

Any change to a stored file, but for a new settings key, raises its number in FORMATS and adds a
migration in migrations.py.
"""

from dataclasses import fields
from pathlib import Path

from rltrain.config import stored
from rltrain.config.schema import Settings
from rltrain.config.stored import Content
from rltrain.runs.migrations import MIGRATIONS

FORMATS = {"summary": 1, "policy": 3, "checkpoint": 3}


def upgrade(kind: str, version: int, content: Content, file: Path) -> Content:
    """The content of `file` in today's format."""
    stored.refuse_later(version, FORMATS[kind], file)
    if kind == "checkpoint":  # first, since a migration may read them
        stored.refuse_unknown(content["settings"], file)
        stored.fill_in(content["settings"])
    for earlier in range(version, FORMATS[kind]):
        content = MIGRATIONS[kind, earlier](content, file)
    for policy in _policies_in(kind, content):
        stored.refuse_unknown(policy["settings"], file)
        for field in fields(Settings):  # a policy has only some of the sections
            if field.name in policy["settings"]:
                stored.fill_in(policy["settings"][field.name], field.type)
    return content


def _policies_in(kind: str, content: Content) -> list[Content]:
    if kind == "checkpoint":
        return list(content["results"]["policies"].values())
    return [content] if kind == "policy" else []
