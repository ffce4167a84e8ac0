"""Records one inference's trace, with each operator and kernel under the module that ran it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from layerscope._network import Layer, Network
from layerscope._spans.kernel import Span
from layerscope_protocol.torch_trace import NONE, Kind, Placing, Role, device_named, layer_name

MARK = "layerscope#"
"""With a number, the name of the event that a module's call is in the trace."""
_MOST_LAYERS = 20_000


class _Event(NamedTuple):
    kind: int
    start: int
    end: int
    correlation: int


class OperatorLayers:
    """Declares each in `network` when it first runs."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._layers: dict[tuple[Layer, Kind], Layer] = {}

    def record(self, trace: Iterable[Mapping[str, Any]], modules: Sequence[Layer], parent: Span, start_ns: int) -> None:
        """`modules` has the layer for each mark's number. The first is the outermost, and started at `start_ns`."""
        kinds, host, kernels = _read(trace)
        placing = Placing(kinds)
        placing.add_thread(*zip(*host, strict=True))
        placing.add_kernels([each.kind for each in kernels], [each.correlation for each in kernels])
        events, device = host + kernels, device_named(kinds)
        inside = defaultdict[int, list[int]](list)
        for event, (holder, place) in enumerate(zip(placing.parent_of, placing.place_of, strict=True)):
            if place != NONE:
                inside[holder].append(event)
        shift = start_ns - host[0].start

        def run(event: int, around: Layer, span: Span) -> None:
            kind, start, end = kinds[events[event].kind], events[event].start + shift, events[event].end + shift
            is_kernel = kind.role == Role.KERNEL
            if kind.role == Role.MODULE:
                layer = modules[int(kind.name)]
            else:
                layer = self._layer(around, kind, device if is_kernel else "")
            with layer.run(parent=span, start_ns=start, end_ns=end, device_time=is_kernel) as own:
                for child in inside.get(event, ()):
                    run(child, layer, own)

        with self._network.inference(parent=parent, start_ns=start_ns, end_ns=host[0].end + shift) as inference:
            run(0, modules[0], inference)

    def _layer(self, around: Layer, kind: Kind, backend: str) -> Layer:
        if (layer := self._layers.get((around, kind))) is None:
            if len(self._layers) == _MOST_LAYERS:
                raise ValueError(f"there are more than {_MOST_LAYERS:,} different ones")
            op = None if kind.role == Role.KERNEL else kind.name
            layer = self._network.layer(layer_name(kind, around.name), op=op, backend=backend, parent=around)
            self._layers[around, kind] = layer
        return layer


def _read(trace: Iterable[Mapping[str, Any]]) -> tuple[list[Kind], list[_Event], list[_Event]]:
    """The kinds, the events of the outermost mark's thread from that on, and the kernels."""
    numbers: dict[tuple[str, str], int] = {}
    kinds: list[Kind] = []
    threads = defaultdict[object, list[_Event]](list)
    kernels: list[_Event] = []
    outermost = None
    for each in (each for each in trace if each.get("ph") == "X"):
        category, name = key = each.get("cat", ""), each["name"]
        if (number := numbers.setdefault(key, len(kinds))) == len(kinds):
            is_a_mark = name.startswith(MARK) and category == "cpu_op"
            kinds.append(Kind(Role.MODULE, name.removeprefix(MARK)) if is_a_mark else Kind.of(category, name))
        role, start, thread = kinds[number].role, _nanoseconds(each["ts"]), (each["pid"], each["tid"])
        correlation = each.get("args", {}).get("correlation", 0) if role >= Role.CALL else 0
        event = _Event(number, start, start + _nanoseconds(each["dur"]), correlation)
        if role > Role.STEP and event.end >= start:
            (kernels if role == Role.KERNEL else threads[thread]).append(event)
        if kinds[number] == (Role.MODULE, "0") and (outermost is None or start < outermost[0].start):
            outermost = event, thread
    if outermost is None:
        raise ValueError("the trace lacks the model's call")
    first, own = outermost
    later = (each for each in threads[own] if each is not first and each.start >= first.start)
    return kinds, [first, *sorted(later, key=lambda each: (each.start, -each.end))], kernels


def _nanoseconds(microseconds: float) -> int:
    whole, fraction = divmod(microseconds, 1)
    return int(whole) * 1000 + round(fraction * 1000)
