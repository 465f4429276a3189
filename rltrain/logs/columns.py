"""Decides which of a table's columns means what, from the settings and the columns' names.

The reward may also be a formula over the columns.
"""

import ast
import re
from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
from simpleeval import SimpleEval

from rltrain.config.schema import Data
from rltrain.logs.files import TableFile
from rltrain.logs.text import plain_name
from rltrain.logs.time import NO_CLOCK
from rltrain.support.errors import BadInput

# A `data.` key that is not set takes the columns whose plain names match one of its patterns.
# The first pattern that matches any column wins.
USUAL = {
    "observation": (r"obs(ervation)?\d*", r"observations\d*"),
    "action": (r"act(ion)?\d*", r"actions\d*"),
    "reward": ("reward", "rewards"),
    "episode": ("episode", "(episode|ep|traj|trajectory)(s|id|index|no|nr|number)?"),
    "terminated": ("terminated", "terminations?"),
    "truncated": ("truncated", "truncations?|timeouts"),
    "time": (),
    "next_observation": (),
}
# A column with one of the following names may be the clock, end episodes or label them. Its cells
# decide whether it does.
TIME = (
    "t(stamp|s|ms|us|μs|sec)?|"
    "((sim|elapsed|date|local)?time|zeit|uhrzeit|temps|tiempo|tempo|elapsed|date|datum|xvalue)"
    "(stamp|stempel)?(s|ms|us|μs|ns|secs?|seconds|min|minutes|h|hours|utc)?"
)
COUNTER = "step"
VAGUE_TIME = ".*(time|zeit).*|t(out|min|h)|steps|sample|index|frame|seconds"
DONE = "dones?|terminals?|timeout"
RUN = "(run|trial)(id|no|nr|number)?"

# A table must have a column for each of these keys.
NEEDED = ("observation", "action", "reward")
# These keys may name several columns.
SEVERAL = ("observation", "action", "next_observation")
# No two of these keys may name the same column.
STRUCTURE = {"episode", "terminated", "truncated", "time"}

# A reward's formula may use the following operators and functions.
COMPARISONS = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    # A comparison gives a number, since NumPy neither negates nor subtracts booleans.
    **{
        kind: lambda a, b, test=test: test(a, b).astype(float) for kind, test in COMPARISONS.items()
    },
}
FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "min": np.minimum,
    "max": np.maximum,
}
NEXT = "next"  # next(y) is the value of y in the following row.
ARGUMENTS = {name: function.nin for name, function in FUNCTIONS.items()} | {NEXT: 1}
RULES = (
    f"A formula may have columns, numbers, + - * / **, comparisons and {', '.join(ARGUMENTS)}. "
    "Put a name with spaces or signs between backticks: -abs(`Set point` - `Temp °C`)."
)


class Columns:
    """`places` gives, for each `data.` key, the indices of the columns that hold its values."""

    def __init__(self, file: TableFile, settings: Data) -> None:
        self.path = file.path
        self.names = file.names
        self.separator = file.separator
        self.has_no_clock = settings.time == NO_CLOCK and NO_CLOCK not in file.names
        self.formula: Formula | None = None
        self.variables: dict[str, int] = {}  # the place of each variable in the formula
        self.places = {key: self._named(key, _given(settings, key)) for key in USUAL}
        for key in USUAL:
            if not _given(settings, key):
                self.places[key] = self._usual(key)
        self._refuse_clashes()
        self.successors = self.places["next_observation"] or self._likely_successors()

    def unused(self, pattern: str = ".*") -> list[int]:
        """Returns the places of the columns without a role whose plain names match `pattern`."""
        used = {place for places in self.places.values() for place in places}
        used |= set(self.variables.values())
        names = enumerate(map(plain_name, self.names))
        return [place for place, name in names if place not in used and re.fullmatch(pattern, name)]

    def _likely_successors(self) -> list[int]:
        """Returns the columns such as next_y or y_next, if every observed column has one."""
        places = []
        for place in self.places["observation"]:
            name = plain_name(self.names[place])
            places += self.unused(f"next{name}|{name}next")[:1]
        return places if len(places) == len(self.places["observation"]) else []

    def _named(self, key: str, names: list[str]) -> list[int]:
        """Returns the places of the columns that the user has named with a key."""
        if key == "time" and self.has_no_clock:
            return []
        if key == "reward" and names and names[0] not in self.names:
            return self._reward(names[0])
        return [place for name in names for place in self._find(key, name)]

    def _reward(self, text: str) -> list[int]:
        """Returns the reward's column, or no column if `text` is a formula.

        The formula is tried first. Otherwise -cost would match the column cost by its plain name.
        """
        try:
            formula = Formula(text)
            found = {v: self._find("reward", name)[0] for v, name in formula.columns.items()}
        except BadInput:
            # A column's own signs may be typed, but |y| and y^2 do not name the columns y and y2.
            signs = set(re.findall(r"[^\w\s]", text))
            alike = [name for name in self.names if plain_name(name) == plain_name(text)]
            if not any(signs <= set(name) for name in alike) or text.startswith("-"):
                raise
            return self._find("reward", text)
        if text.isidentifier():
            return list(found.values())
        self.formula = formula
        self.variables = found
        return []

    def _find(self, key: str, wanted: str) -> list[int]:
        """Looks for the exact name, then for a list's entries, and then for the plain name."""
        found = [place for place, name in enumerate(self.names) if name == wanted]
        entry = re.compile(re.escape(wanted) + r"\[\d+\]")
        entries = [place for place, name in enumerate(self.names) if entry.fullmatch(name)]
        if not found and entries and key in SEVERAL:
            return entries
        if not found and plain_name(wanted):
            plain = enumerate(map(plain_name, self.names))
            found = [place for place, name in plain if name == plain_name(wanted)]
        if len(found) != 1:
            fault = "several columns" if found else "no column"
            raise BadInput(
                f"data.{key}: {self.path} has {fault} named {wanted!r}. {self._listed(key)}"
            )
        return found

    def _usual(self, key: str) -> list[int]:
        """Returns the places of the columns that have the usual names for a key."""
        candidates = (self.unused(pattern) for pattern in USUAL[key])
        found = next((places for places in candidates if places), [])
        if key == "reward" and not found:
            raise BadInput(
                f"{self.path} has no reward. Set data.reward to a column, or to a formula such as "
                f"data.reward='-abs(setpoint - y)'. {self._listed(key)}"
            )
        if key in NEEDED and not found:
            raise BadInput(
                f"Set data.{key} to the column of {self.path} that holds it. {self._listed(key)}"
            )
        if key not in SEVERAL:
            return self._find(key, self.names[found[0]]) if found else []
        # The columns go by their numbers, so that obs_2 comes before obs_10.
        return sorted(found, key=lambda place: int(re.sub(r"\D", "", self.names[place]) or 0))

    def _listed(self, key: str) -> str:
        """Returns the end of a message about a key, which lists the columns to choose from."""
        listed = f"Its columns are: {', '.join(self.names)}."
        if not all(map(str.isascii, self.names)):
            listed += " If these names look garbled, set data.encoding."
        return f"{listed} {RULES}" if key == "reward" else listed

    def _refuse_clashes(self) -> None:
        uses = [(key, place) for key, places in self.places.items() for place in places]
        for (first, place), (second, other) in combinations(uses, 2):
            keys = {first, second}
            if place == other and (len(keys) == 1 or "action" in keys or keys <= STRUCTURE):
                raise BadInput(
                    f"{self.path}: the column {self.names[place]!r} is named twice, by "
                    f"data.{first} and by data.{second}. Name another column in one of them."
                )
        observed = self.places["observation"]
        following = self.places["next_observation"]
        if following and (len(following) != len(observed) or following == observed):
            raise BadInput(
                f"data.next_observation must name {len(observed)} columns of {self.path}: for each "
                "of data.observation, the one with its value a step later."
            )


class Formula:
    """A reward that is computed from columns. simpleeval evaluates it, so no code can run."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: dict[str, str] = {}  # the name of each variable's column
        self.looks_ahead = False  # whether the formula calls next()
        # Each name between backticks is replaced by a variable that Python can parse.
        quoted = {f"_quoted_{i}": name for i, name in enumerate(re.findall("`(.*?)`", text))}
        variables = iter(quoted)
        self.source = re.sub("`.*?`", lambda _: f" {next(variables)} ", text).strip()
        try:
            if "#" in self.source:
                raise ValueError  # Python would take the rest for a comment.
            self.tree = ast.parse(self.source, mode="eval").body
            self._check(self.tree, quoted)
            # A formula may be too deep to evaluate, which one row shows as well as all.
            self.evaluate({name: np.zeros(1) for name in self.columns}, np.zeros(1, bool))
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            raise BadInput(
                f"data.reward={text} is neither a column nor a formula. {RULES}"
            ) from None

    def _check(self, node: ast.expr, quoted: dict[str, str]) -> None:
        """Notes the columns, and refuses all that is not arithmetic."""
        parts: list[ast.expr] = []
        match node:
            case ast.Name(name):
                self.columns[name] = quoted.get(name, name)
            case ast.Constant(int() | float() as value):
                node.value = float(value)  # An integer's powers could overflow unnoticed.
            case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
                parts = [operand]
            case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]) if (
                type(operator) in OPERATORS
            ):
                parts = [a, b]
            case ast.Call(ast.Name(name), parts, []) if ARGUMENTS.get(name) == len(parts):
                self.looks_ahead |= name == NEXT
            case _:
                raise ValueError
        for part in parts:
            self._check(part, quoted)

    def evaluate(self, values: dict[str, np.ndarray], has_next: np.ndarray) -> np.ndarray:
        """Returns each row's reward. In a row that has no next row, next(y) is its own y."""
        following = np.arange(len(has_next)) + has_next
        functions = FUNCTIONS | {NEXT: lambda x: np.broadcast_to(x, following.shape)[following]}
        with np.errstate(all="ignore"):
            result = SimpleEval(OPERATORS, functions, values).eval(self.source, self.tree)
        return np.broadcast_to(result, following.shape)


def table_keys(settings: Data) -> list[str]:
    """Returns the keys that are set, among those that only a table can use."""
    return [f"data.{key}" for key in (*USUAL, "missing", "encoding") if _given(settings, key)]


def expected_names(settings: Data) -> str:
    """Returns a pattern for the plain names that a header may hold."""
    named = [plain_name(name) for key in USUAL for name in _given(settings, key)]
    usual = [pattern for patterns in USUAL.values() for pattern in patterns]
    return "|".join([*named, *usual, TIME, COUNTER])


def _given(settings: Data, key: str) -> list[str]:
    """Returns the value of a `data.` key as a list of names, which is empty if it is not set."""
    value = getattr(settings, key)
    names = value if isinstance(value, list) else [value]
    return [str(name) for name in names if name is not None]
