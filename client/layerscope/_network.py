"""Networks and their layers, as the application sees them."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from layerscope._profiler.profiler import Profiler, register_beneath, unregister
from layerscope._spans.declarations import NO_SLOT, Declarations, text_of
from layerscope._spans.kernel import Queue, Site, Span
from layerscope_protocol.costs.cost import COUNTS, LARGEST, UNKNOWN, Cost, encode_facts
from layerscope_protocol.labels import UNNAMED, Further, Known
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.packing import FACTS, NOTE, PATH
from layerscope_protocol.span_records import EXECUTION, INFERENCE, LOAD

Attributes = Mapping[str, str | int | float | bool | None]


class OpenSpan(Protocol):
    """The type of `Layer.run`, `Network.inference` and `Network.loading`."""

    def __call__(
        self,
        *,
        parent: Span | None = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
        device_time: bool = False,
        attributes: Attributes | None = None,
    ) -> Span: ...


class _Timed:
    """What layers and networks share: a name, and runs that can be recorded afterwards."""

    __slots__ = ("__weakref__", "_site", "name")
    _site: Site
    name: str

    def record(
        self,
        start_ns: int,
        end_ns: int,
        *,
        parent: Span | None = None,
        device_time: bool = False,
        attributes: Attributes | None = None,
    ) -> Span:
        """Add a run that was measured elsewhere, on the clock of `time.monotonic_ns`."""
        with self._site.open(
            parent=parent, start_ns=start_ns, end_ns=end_ns, device_time=device_time, attributes=attributes
        ) as span:
            return span

    def __repr__(self) -> str:
        return f"<layerscope.{type(self).__name__} {self.name!r}>"


class Layer(_Timed):
    """One layer of a network. `run()` gives the span for one execution of it."""

    # `run` is the kernel's own method: a Python method around it would cost as much as the span.
    __slots__ = ("run",)

    def __init__(self, name: str, site: Site) -> None:
        self.name = name
        self._site = site
        self.run: OpenSpan = site.open


class Network(_Timed):
    """A loaded network. `inference()` gives the span for one run of it, and `loading()` for its set-up."""

    __slots__ = ("_declarations", "_definition", "_profiler", "_queue", "_sites", "_told", "inference", "loading")

    def __init__(self, name: object, queue: Queue, declarations: Declarations) -> None:
        self.name = text_of(name)
        self._queue = queue
        self._declarations = declarations
        self._definition = declarations.load(self.name)
        self._profiler: Profiler | None = None
        self._told: set[object] = set()
        guid = self._definition.guid
        self._site = queue.site(INFERENCE, guid, guid, guid, NO_SLOT)
        loading = queue.site(LOAD, guid, guid, guid, NO_SLOT)
        self._sites = [self._site, loading]
        self.inference: OpenSpan = self._site.open
        self.loading: OpenSpan = loading.open

    def layer(
        self,
        name: str | None = None,
        *,
        inputs: Iterable[Layer] = (),
        backend: str | None = None,
        op: str | None = None,
        shapes: object = None,
        parent: Layer | None = None,
        flops: float | None = None,
        bytes: float | None = None,
        activation_bytes: float | None = None,
        parameters: float | None = None,
        weight_bytes: float | None = None,
        dtype: object = None,
    ) -> Layer:
        """Declare a layer. `inputs` feed it, `parent` contains it, and `shapes` is shown as its `str`.

        The rest is what one run of it costs, without the layers inside it. A run can differ, by giving `flops`,
        `bytes` or `activation_bytes` as attributes.
        """
        counts = map(_count, COUNTS, (flops, bytes, activation_bytes, None, parameters, weight_bytes))
        cost = Cost._make([*counts, text_of(dtype) or None, None])
        layer = self._add(name, inputs, backend, op, shapes, parent, boundary=False)
        self._add_cost(layer, cost)
        return layer

    def input(self, name: str | None = None, *, backend: str | None = None, shapes: object = None) -> Layer:
        """Declare an input layer as Arm NN does, with a new workload for each inference."""
        return self._add(name, (), backend, None, shapes, None, boundary=True)

    def output(
        self,
        name: str | None = None,
        *,
        inputs: Iterable[Layer] = (),
        backend: str | None = None,
        shapes: object = None,
    ) -> Layer:
        """Declare an output layer as Arm NN does, with a new workload for each inference."""
        return self._add(name, inputs, backend, None, shapes, None, boundary=True)

    def profiler(self) -> Profiler:
        """This network's profiler, at first disabled.

        Until the network is unloaded, it is the calling thread's whenever that thread has no other.
        """
        self._profiler = self._profiler or Profiler()
        if not self._site.unloaded:
            register_beneath(self._profiler)
        return self._profiler

    def unload(self) -> bool:
        """End the network's life, or give False if it has ended. Inferences under way are still recorded."""
        if self._site.unloaded:
            return False
        for site in self._sites:
            site.unloaded = True
        self._declarations.unload(self._definition)
        if self._profiler:
            unregister(self._profiler)
        return True

    def __enter__(self) -> Network:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    def _note(self, text: str) -> None:
        """Tell the readers of this network's report something, once."""
        if text not in self._told:
            self._told.add(text)
            self._declarations.add_tag(self._definition, self._definition.guid, text, NOTE)

    def _tell(self, facts: Mapping[str, object]) -> None:
        """About what it runs on, as values that JSON can hold. A later value of a key replaces an earlier one."""
        if (text := encode_facts(facts)) not in self._told:
            self._told.add(text)
            self._declarations.add_tag(self._definition, self._definition.guid, text, FACTS)

    def _add_cost(self, layer: Layer, cost: Cost) -> None:
        if cost != UNKNOWN:
            self._declarations.add_tag(self._definition, layer._site.entity, cost.encode(), FACTS)

    def _set_origin(self, find: Callable[[], object]) -> None:
        """What is the same for each load of this model, and for no other. Without it, a collector compares layers."""
        if PATH in self._told:
            return
        self._told.add(PATH)
        with contextlib.suppress(Exception):
            digest = f"{zlib.crc32(repr(find()).encode()):08x}"
            self._declarations.add_tag(self._definition, self._definition.guid, digest, PATH)

    def _forget_origin(self) -> None:
        self._told.discard(PATH)

    def _amend(self, layer: Layer, *, backend: str, shapes: str) -> None:
        """For what only running a layer shows."""
        self._declarations.add_tag(self._definition, layer._site.entity, backend, Known.BACKEND_ID)
        self._declarations.add_tag(self._definition, layer._site.entity, shapes, Further.SHAPES)

    def _place(self, layer: Layer, path: str) -> None:
        """For a layer whose name does not say where it stands in the model."""
        self._declarations.add_tag(self._definition, layer._site.entity, path, PATH)

    def _connect(self, sources: Iterable[Layer], layer: Layer) -> None:
        for ends in ((source._site.entity, layer._site.entity) for source in sources if source is not layer):
            if ends not in self._told:
                self._told.add(ends)
                self._declarations.add_connection(self._definition, *ends)

    def _add(
        self,
        name: object,
        inputs: Iterable[Layer],
        backend: object,
        op: object,
        shapes: object,
        parent: Layer | None,
        *,
        boundary: bool,
    ) -> Layer:
        if self._site.unloaded:
            raise ValueError(f"cannot add the layer {name!r}: {self!r} is unloaded")
        if isinstance(inputs, Layer | str):
            raise TypeError(f"inputs must be a list of layers, not {inputs!r}")
        declarations, network = self._declarations, self._definition.guid
        layer = LayerDefinition(
            guid=next(declarations.guids),
            workload=0 if boundary else next(declarations.guids),
            name=text_of(name) or UNNAMED,
            backend=text_of(backend),
            operator=text_of(op),
            shapes=text_of(shapes),
            parent=0 if parent is None else self._guid_of(parent, "parent"),
            inputs=tuple(self._guid_of(source, "input") for source in inputs),
        )
        declarations.add_layer(self._definition, layer)
        if boundary:
            label = declarations.backend_label(layer.backend)
            slot = len(self._site.boundary)
            site = self._queue.site(EXECUTION, network, layer.guid, label, slot)
            self._site.boundary += (site,)
        else:
            site = self._queue.site(EXECUTION, network, layer.guid, layer.workload, NO_SLOT)
        self._sites.append(site)
        return Layer(layer.name, site)

    def _guid_of(self, layer: object, role: str) -> int:
        if not isinstance(layer, Layer):
            raise TypeError(f"a layer's {role} must be a layer, not {layer!r}")
        if layer._site.queue is not self._queue or layer._site.network != self._definition.guid:
            raise ValueError(f"the {role} {layer!r} is not a layer of {self!r}")
        return layer._site.entity


def _count(name: str, value: float | None) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value <= LARGEST:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {value!r}")
    return int(value)
