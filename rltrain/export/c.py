"""Writes a policy as one C99 file and its header."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from torch import nn

from rltrain.agents.xqc.networks import with_norms_folded
from rltrain.config.schema import Settings
from rltrain.controllers.policy import Policy
from rltrain.controllers.task_policy import TaskPolicy
from rltrain.export import c_loop
from rltrain.export.c_check import check
from rltrain.export.c_network import Network, literal
from rltrain.export.notes import usage_notes
from rltrain.support import outputs
from rltrain.support.errors import BadInput
from rltrain.support.files import make_folder, replacing


class Costs(NamedTuple):
    """In bytes, but for the last."""

    constants: int
    state: int
    stack: int
    multiplications: int


class Written(NamedTuple):
    prefix: str  # of the names in the header
    costs: Costs
    difference: float | None  # from the policy, as a share of the action range; None if unchecked


def export(policy: Policy, to: Path, settings: Settings) -> Written:
    header = to.with_suffix(".h")
    _refuse_other_actors(policy)
    outputs.refuse_to_overwrite([to, header])
    history, actions, prefix = policy.history, policy.actions, _prefix(to.stem)
    task = policy if isinstance(policy, TaskPolicy) else None
    actor = nn.Identity() if task and task.is_pid else with_norms_folded(policy.network)
    network = Network(actor, history.size)
    low, high = actions.float32_bounds()
    bounds = {"centre": actions.centre, "radius": actions.radius, "low": low, "high": high}
    constants = network.constants | {f"action_{k}": v.tolist() for k, v in bounds.items()}
    costs = Costs(
        4 * sum(map(len, constants.values())),
        4 * ((history.size if history.length else 0) + actions.size + 2),
        4 * (history.size + sum(network.arrays.values())),
        network.multiplications + actions.size,
    )
    if task:
        constants |= c_loop.constants(task)
        costs = Costs(4 * sum(map(len, constants.values())), *c_loop.costs(task, network))
    values: dict[str, Any] = {
        "policy": policy,
        "prefix": prefix,
        "costs": costs,
        "seal": outputs.BLANK_SEAL,
        "notes": usage_notes(policy),
        "network": network,
        "constants": constants,
        "bounds": list(zip(low, high, strict=True)),
    }
    for key in ("observation", "action"):  # a log's columns are all that its user knows them by
        names = getattr(settings.data, key) or []
        values[f"{key}_names"] = list(map(str, names if isinstance(names, list) else [names]))
    values["task"] = settings.env.id if settings.env.exists else str(settings.data.path)
    kind, values = ("loop", values | c_loop.FOR_TEMPLATES) if task else ("policy", values)
    declarations = _render(f"{kind}.h.jinja", values)
    # C has no way to escape a character in an #include, so an odd name gets the header's text.
    is_plain = re.fullmatch(r"[A-Za-z0-9_. +-]+", header.name)
    include = f'#include "{header.name}"' if is_plain else declarations
    source = _render(f"{kind}.c.jinja", values | {"include": include})
    main = _render("check.c.jinja", values)
    difference = check(policy, source, (header.name, declarations), main)
    make_folder(to.parent, "to")
    # A full disk must not leave one policy's source beside another's header.
    with replacing(to) as new_source, replacing(header) as new_header:
        new_source.write_bytes(outputs.sealed(source.encode()))
        new_header.write_bytes(outputs.sealed(declarations.encode()))
    return Written(prefix, costs, difference)


def _refuse_other_actors(policy: Policy) -> None:
    if policy.picture:
        name = policy.settings["algo"]["name"]
        raise BadInput(
            f"C export does not cover algo={name}'s convolutions. Use ONNX: to=policy.onnx."
        )
    if policy.settings["network"]["actor"]:
        raise BadInput(
            "C export covers rltrain's own actors, and this run uses your network.actor. "
            "Export it as ONNX: to=policy.onnx."
        )


def _prefix(stem: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def _render(template: str, values: dict[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": _in_a_comment, "numbers": _numbers, "literal": literal}
    return templates.get_template(template).render(values)


def _in_a_comment(text: str) -> str:
    """One line of ASCII that can neither end the comment, nor start one, nor form a trigraph."""
    return json.dumps(text)[1:-1].replace("*", r"\x2a").replace("?", r"\x3f")


def _numbers(values: list[float]) -> str:
    rows = (", ".join(map(literal, values[i : i + 6])) for i in range(0, len(values), 6))
    return textwrap.indent(",\n".join(rows), "    ")
