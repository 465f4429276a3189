"""The values that a search may draw for each key."""

from typing import Any, NamedTuple

from hydra.core.override_parser.types import Transformer

from rltrain.config.composing import overrides
from rltrain.support.errors import BadInput
from rltrain.sweep.plan import MOST_RUNS


class Dimension(NamedTuple):
    key: str  # as an override starts
    values: list[Any]  # all the choices, or the lowest and the highest number
    is_choice: bool = False
    step: float | None = None
    log: bool = False

    def override(self, value: Any) -> str:
        return f"{self.key}={value}"

    def distribution(self, is_whole: bool) -> Any:
        from optuna import distributions

        if self.is_choice:
            return distributions.CategoricalDistribution(self.values)
        low, high = self.values
        if is_whole:
            return distributions.IntDistribution(int(low), int(high), self.log, int(self.step or 1))
        return distributions.FloatDistribution(low, high, self.log, self.step)


def dimension(argument: str) -> Dimension:
    override = overrides.read(argument)
    sweep: Any = override.value()
    key, shown = override.get_key_element(), argument.lstrip("+")
    if override.is_interval_sweep():
        log = "log" in sweep.tags
        if sweep.start > sweep.end or (log and sweep.start <= 0):
            raise BadInput(f"{shown} must run from low to high, and above 0 with tag(log).")
        return Dimension(key, [sweep.start, sweep.end], log=log)
    if not (size := overrides.count_values(override)):
        raise BadInput(f"{shown} is empty. Widen it.")
    if override.is_range_sweep() and not (sweep.shuffle and size <= MOST_RUNS):
        ends = sweep.start, sweep.start + (size - 1) * sweep.step  # a range leaves out its stop
        return Dimension(key, sorted(round(end, 12) for end in ends), step=abs(sweep.step))
    return Dimension(key, list(override.sweep_iterator(Transformer.encode)), is_choice=True)
