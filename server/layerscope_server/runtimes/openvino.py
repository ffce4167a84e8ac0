"""A model in OpenVINO. Each inference is timed, and its nodes have means, which is all that OpenVINO keeps."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from layerscope import machine
from layerscope_protocol.attributes import Key
from layerscope_protocol.averages import LayerAverages, NetworkAverages
from layerscope_protocol.layers import format_tensors
from layerscope_server.errors import InputError
from layerscope_server.importers.openvino import graph_of
from layerscope_server.importers.sheets import Row, Sheet, Sheets, Timed
from layerscope_server.runtimes import Setup
from layerscope_server.runtimes.model import Input, Model, failing_as

# Importing OpenVINO would start its telemetry. Where that is missing, it takes a stub.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino  # noqa: E402

_CPU, _BATCH = "CPU", "batch"
_TOKEN_INPUTS = "decoder_input_ids", "input_ids", "inputs_embeds"


class _Request(Model):
    """It is compiled at its first run, for the shapes of those inputs."""

    def __init__(self, setup: Setup, warmup: int) -> None:
        super().__init__(setup.path)
        self._setup, self._warmup, self._core = setup, warmup, openvino.Core()
        self._device = _device(self._core, setup)
        with failing_as(f"cannot load {setup.path}"):
            self._model = self._core.read_model(setup.path)
        self._compiled: Any = None
        self._request: Any = None
        self._sheet = Sheet(name=setup.path.stem)
        self._warm: dict[str, float] = {}

    def inputs(self) -> list[Input]:
        if self._setup.path.suffix.lower() == ".onnx":
            with contextlib.suppress(Exception):  # ONNX Runtime is missing, or cannot load what OpenVINO can
                from layerscope_server.runtimes.onnxruntime import inputs_of

                return inputs_of(self._setup.path)
        return list(map(_input, self._model.inputs))

    def infer(self, feed: dict[str, Any]) -> None:
        spans = self._sheet.spans
        if not self._request:
            self._compile(feed)
        self._request.reset_state()
        start = time.monotonic_ns()
        self._request.infer(share_outputs=True)
        spans.append(Timed(start, time.monotonic_ns() - start))
        if len(spans) == self._warmup:
            self._warm = self._means()

    def _compile(self, feed: dict[str, Any]) -> None:
        given = {port: feed[name] for port in self._model.inputs for name in _names(port) if name in feed}
        settings: dict[str, object] = {"PERF_COUNT": True, "PERFORMANCE_HINT": "LATENCY"}
        if self._device == _CPU:  # Pinned, it would keep to the first cores whatever else ran there.
            settings |= {"NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
            settings |= {"INFERENCE_NUM_THREADS": self._setup.threads} if self._setup.threads else {}
        places = {port: place for place, port in enumerate(self._model.inputs)}
        arrays = {places[port]: array for port, array in given.items()}
        start = time.monotonic_ns()
        self._model.reshape({place: list(array.shape) for place, array in arrays.items()})
        self._compiled = self._core.compile_model(self._model, self._device, settings)
        self._request = self._compiled.create_infer_request()
        self._sheet.over = NetworkAverages(load_ns=time.monotonic_ns() - start)
        for place, array in arrays.items():
            self._request.set_input_tensor(place, openvino.Tensor(array))
        self._sheet.attributes = _work(feed)

    def _means(self) -> dict[str, float]:
        """In nanoseconds, over every run since it was compiled."""
        return {x.node_name: x.real_time / timedelta(microseconds=1) * 1000 for x in self._request.profiling_info}

    def write(self, capture: Path) -> None:
        sheet, runs = self._sheet, len(self._sheet.spans)
        with failing_as(f"cannot get the node times of {self._setup.path}"):
            sheet.rows, means, sheet.facts = self._rows(), self._means(), self._facts()
        # Other devices are not known to keep a plain running mean, which this takes apart.
        warmup = self._warmup if self._device == _CPU and runs > self._warmup else 0
        for row in sheet.rows:
            row.backend = self._device.lower()
            if row.name in means and (row.times or means[row.name]):
                total = means[row.name] * runs - self._warm.get(row.name, 0) * warmup
                row.times = LayerAverages(max(round(total / (runs - warmup)), 0), device=self._device != _CPU)
        sheet.over = sheet.over._replace(inferences=runs - warmup if self._device == _CPU else None, warmup=warmup)
        if lowered := self._lowered_to():
            sheet.remarks.append(f"OpenVINO chose to compute in {lowered} on this device.")
        conversion = Sheets(software=f"OpenVINO {sheet.facts['runtime_version']}", networks=[sheet])
        with capture.open("wb") as file:
            file.writelines(conversion.conversion(str(self._setup.path)).packets(sheet.name, lambda _: None))

    def _rows(self) -> list[Row]:
        with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
            openvino.serialize(self._compiled.get_runtime_model(), graph := Path(scratch, "graph.xml"))
            text = graph.read_text(errors="replace")
        return graph_of([text[text.index("<net") :]], "the execution graph").rows

    def _facts(self) -> dict[str, object]:
        facts = {**machine.describe(), "runtime": "OpenVINO", "runtime_version": openvino.__version__.partition("-")[0]}
        if self._device == _CPU:
            return facts | {"threads": self._compiled.get_property("INFERENCE_NUM_THREADS")}
        return facts | {"device": self._core.get_property(self._device, "FULL_DEVICE_NAME")}

    def _lowered_to(self) -> str | None:
        with contextlib.suppress(RuntimeError):  # Not every device says.
            name = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            return {"bf16": "bfloat16", "f16": "float16"}.get(name)
        return None


@contextlib.contextmanager
def recorded(setup: Setup, capture: Path, warmup: int) -> Iterator[Model]:
    yield (request := _Request(setup, warmup))
    request.write(capture)


def _device(core: Any, setup: Setup) -> str:
    wanted, *others = [name.upper() for name in setup.providers] or [_CPU]
    if others:
        raise InputError("OpenVINO takes one --provider, which names its device")
    if wanted != _CPU and wanted not in {x for name in core.available_devices for x in (name, name.partition(".")[0])}:
        raise InputError(f"this OpenVINO has no device {wanted!r}; it has {', '.join(core.available_devices)}")
    return wanted


def _names(port: Any) -> list[str]:
    return sorted(port.get_names()) or [port.get_node().get_friendly_name()]


def _input(port: Any) -> Input:
    """Its dimensions have no names, so an open first one is called `batch`."""
    shape, element = port.get_partial_shape(), port.get_element_type()
    sizes: list[Any] = [x.get_length() if x.is_static else None for x in shape] if shape.rank.is_static else []
    if sizes and sizes[0] is None:
        sizes[0] = _BATCH
    type_ = element.get_type_name() if element.get_type_name() in ("bf16", "string") else element.to_dtype().name
    return Input(_names(port)[0], sizes, type_)


def _work(feed: dict[str, Any]) -> dict[str, str | int]:
    """The attributes that a session of ONNX Runtime would give the same inputs, so that the two compare."""
    tokens = next((name for name in _TOKEN_INPUTS if name in feed), None)
    shapes = [feed[name].shape for name in sorted(feed, key=lambda name: name != tokens) if not name.startswith("past")]
    work: dict[str, str | int] = {Key.SHAPE.value: format_tensors(shapes)} if shapes else {}
    work |= {Key.BATCH.value: shapes[0][0]} if shapes and shapes[0] else {}
    return work | ({Key.TOKENS.value: shapes[0][1]} if tokens and len(shapes[0]) > 1 else {})
