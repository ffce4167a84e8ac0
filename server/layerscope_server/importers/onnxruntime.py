"""ONNX Runtime's profile: a JSON array of trace events."""

import re
from collections.abc import Iterator

from layerscope_protocol.onnxruntime_events import CutOffError, read_events
from layerscope_protocol.onnxruntime_profile import Execution, Profile
from layerscope_protocol.span_records import EXECUTION, INFERENCE, LOAD
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.logs import BETWEEN
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.text import plural

_CATEGORY = r'"cat"\s*:\s*"(?:Session|Node)"'
_NAME = r'"(?:model_run|model_loading_\w+|session_initialization)"|_(?:kernel_time|fence_before)"'
OPENING = re.compile(rf"\[{BETWEEN}\{{(?=[^{{}}]{{0,800}}{_CATEGORY})(?=(?s:.){{0,1500}}?(?:{_NAME}))")
MARKS = '"Session"', '"Node"'


def wrote(events: str) -> bool:
    """For a profile that was wrapped or sorted. Another program may have one of its categories, or one of its names."""
    return all(re.search(pattern, events) for pattern in (_CATEGORY, _NAME))


def read(source: ProfileText) -> Conversion:
    profile, notes, count = Profile(), [], 0
    try:
        for event in read_events(source.chunks):
            profile.add(event)
            count += 1
    except CutOffError:
        notes.append(f"The profile is cut off after {plural(count, 'event')}. All before that is counted.")
    except ValueError as error:
        raise InputError(f"cannot read event {count + 1:,} of {source.name}: {error}") from None
    if not profile.runs:
        cause = "it is cut off before the first model_run" if notes else "it has no model_run of ONNX Runtime"
        if profile.truncation:
            cause = f"{profile.truncation} before the first run ended"
        raise InputError(f"{source.name} has no inferences: {cause}")

    def write(writer: StreamWriter) -> Iterator[float]:
        yield from _ProfileWriter(writer, profile).write()
        notes.extend(profile.notes())
        for strays, noun in (profile.strays, "node execution"), (profile.stray_kernels, "kernel execution"):
            if strays:
                notes.append(f"Left out: {plural(strays, noun)} in no finished run.")

    return Conversion(software="ONNX Runtime profile", write=write, pid=profile.pid, notes=notes)


class _ProfileWriter:
    """Writes a profile as one network, and declares each layer when it first runs."""

    def __init__(self, writer: StreamWriter, profile: Profile) -> None:
        self._writer, self._profile = writer, profile
        self._guid = writer.network()
        self._layers: dict[tuple[int, int], int] = {}

    def write(self) -> Iterator[float]:
        writer = self._writer
        for start, end, thread in self._profile.loads:
            writer.end(writer.start(LOAD, self._guid, 0, start, thread), end, thread)
        for number, ((start, end, thread), executions) in enumerate(self._profile.placed()):
            inference = writer.start(INFERENCE, self._guid, 0, start, thread)
            for _ in self._executions(executions, inference, 0):
                yield number / len(self._profile.runs)
            writer.end(inference, end, thread)
            yield number / len(self._profile.runs)

    def _executions(self, executions: list[Execution], parent: int, container: int) -> Iterator[None]:
        """Pauses when the writer is full: with a loop, one run can be most of the file."""
        writer = self._writer
        for execution in executions:
            number, (start, end, thread), children, _ = execution
            node = self._profile.nodes[number]
            cost = execution.cost(node.op)
            if not (layer := self._layers.get((container, number))):
                layer = writer.layer(self._guid, container, node.name, node.op, node.provider, node.shapes, cost=cost)
                self._layers[container, number] = layer
            span = writer.start(EXECUTION, layer, parent, start, thread, node.device)
            writer.ran_at(span, layer, cost)
            if children:
                yield from self._executions(children, span, layer)
            writer.end(span, end, thread)
            if writer.full:
                yield
