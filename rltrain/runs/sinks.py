"""Where a run's metrics go. A new destination is a class with the methods of `Sink`."""

from collections.abc import Mapping
from typing import Any, Protocol

from rltrain.runs.folder import Summary


class Sink(Protocol):
    """A destination of metrics, such as TensorBoard."""

    def open(self, step: int, settings: Mapping[str, Any]) -> None:
        """The run starts or goes on from `step`. The settings have dotted keys."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def gif(self, step: int, tag: str, data: bytes) -> None: ...

    def close(self, summary: Summary | None) -> None:
        """This process's turn at the run is over. There is no summary if it could not start."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what the sink needs in order to go on after a resume."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Sinks:
    """Passes each call on to several sinks. A sink's name is its key in the checkpoint."""

    def __init__(self, sinks: Mapping[str, Sink]) -> None:
        self.sinks = sinks

    def open(self, step: int, settings: Mapping[str, Any]) -> None:
        for sink in self.sinks.values():
            sink.open(step, settings)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for sink in self.sinks.values():
            sink.scalars(step, values)

    def gif(self, step: int, tag: str, data: bytes) -> None:
        for sink in self.sinks.values():
            sink.gif(step, tag, data)

    def close(self, summary: Summary | None) -> None:
        for sink in self.sinks.values():
            sink.close(summary)

    def state_dict(self) -> dict[str, Any]:
        return {name: sink.state_dict() for name, sink in self.sinks.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.sinks.keys() & state.keys():
            self.sinks[name].load_state_dict(state[name])
