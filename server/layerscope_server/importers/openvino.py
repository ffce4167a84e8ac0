"""What OpenVINO's `benchmark_app` saves: its counters as CSV, JSON or a log, its report, and the execution graph."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from xml.etree import ElementTree

from layerscope_protocol.averages import LayerAverages, NetworkAverages
from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_protocol.costs.tensors import FREE, LAYER_NORM, SOFTMAX, Tensor, attention, counted
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import ProfileText
from layerscope_server.importers.logs import BETWEEN
from layerscope_server.importers.reading import (
    MALFORMED,
    MICROSECOND,
    MILLISECOND,
    Columns,
    Items,
    cause,
    cells,
    header_pattern,
    nanoseconds,
    number,
)
from layerscope_server.importers.sheets import Row, Sheet, Sheets, shapes_of
from layerscope_server.text import duration, plural

CSV = re.compile(header_pattern("layer(?:Name|Type)|exec(?:Status|Type)|(?:real|cpu)Time", "layerName", "execStatus"))
JSON = re.compile(rf'\{{(?:{BETWEEN}"report_type"\s*:\s*"\w+",)?{BETWEEN}"(?:avg|detailed)_performance"\s*:')
LOG = re.compile(r"(?:\[ INFO \] )?(?i:Performance counts (?:sorted )?for \d+-th infer request)")
GRAPH = re.compile(r"<net\s(?=(?s:.){0,1500}?execTimeMcs=)")
REPORT = re.compile(r'Command line parameters[;,\t]*\n|\{\s*"cmd_options"\s*:')

_SOFTWARE, _FACTS = "OpenVINO profile", {"runtime": "OpenVINO"}
_NODES = re.compile(r'"nodes"\s*:\s*\[')
_LOGGED = re.compile(r" (?:Status\.)?(EXECUTED|NOT_RUN|OPTIMIZED_OUT) +layerType: (\S+)")
_LOGGED_TIME, _LOGGED_KERNEL = re.compile(r"realTime( \(ms\))?: (\S+)"), re.compile(r"execType: (\S+)")
_LOGGED_COUNT = re.compile(r"Count: +(\d{1,12}) iterations")
_CONSTANT = "Const", "Constant"
_EVER_NEW = "Memory", "ReadValue", "Random"
_TYPES = {"fp": "float", "bf": "bfloat", "f": "float", "i": "int", "u": "uint", "nf": "float"}
_PRECISION = re.compile(r"([a-z]+)(\d{1,2})")
_MOVING = {"Reorder", "Transpose", "Concatenation", "Concat", "Convert", "Split", "StridedSlice", "Broadcast", "Pad"}
_FOR_EACH_ELEMENT = {"Eltwise": 1, "MVN": LAYER_NORM, "Softmax": SOFTMAX}


class _Counter(NamedTuple):
    name: str
    status: str
    type: str
    kernel: str
    mean_ns: int


@dataclass(slots=True)
class _Request:
    """The counters of one of the requests that ran side by side."""

    counters: list[_Counter] = field(default_factory=list)
    closed: bool = False


def read_csv(source: ProfileText) -> Sheets:
    requests, lines = list[_Request](), "".join(source.chunks).split("\n")
    for at, line in enumerate(lines):
        try:
            if header := "execstatus" in line.lower() and CSV.search(line):
                columns = Columns(header[0], "layerName", "execStatus", "layerType", "execType", "realTime")
                requests.append(_Request())
            elif requests and (at + 1 < len(lines) or _is_whole(line, columns)):
                _add_row(requests[-1], cells(line, columns.separator), columns)
        except ValueError as error:
            raise source.bad_line(at, error) from None
    return _averaged(requests, source.name)


def _is_whole(line: str, columns: Columns) -> bool:
    """Of a last line with no line's end."""
    row = cells(line, columns.separator)
    return "Total" in row or (len(row) >= len(columns.keys) and columns.keys[-1] != "realtime")


def _add_row(request: _Request, row: list[str], columns: Columns) -> None:
    """A fused layer's name may hold the separator, unquoted."""
    readings = list(columns.readings(row))
    fields = next((each for each in readings if _status(each["execstatus"])), readings[-1])
    if status := _status(fields["execstatus"]):
        if columns.separator == "," and fields is not readings[0]:
            raise ValueError("it has more cells than the header, as when decimal commas are not quoted")
        about = fields["layername"], status, fields["layertype"], fields["exectype"]
        request.counters.append(_Counter(*about, nanoseconds(fields["realtime"])))
    elif fields["layername"].startswith("Total"):
        request.closed = True
    elif not request.closed and len(row) == len(columns.keys) and fields["realtime"][-1:].isdigit():
        raise ValueError(f"{fields['execstatus'][:40]!r} is not a status")


def _status(text: str) -> str:
    status = text.strip().upper().removeprefix("STATUS.")
    return status if status in ("EXECUTED", "NOT_RUN", "OPTIMIZED_OUT") else ""


def read_json(source: ProfileText) -> Sheets:
    text, requests, at = "".join(source.chunks), [], 0
    while found := _NODES.search(text, at):
        items, counters = Items(text, found.end()), list[_Counter]()
        try:
            for node in items:
                about = _status(node["status"]), str(node["node_type"]), str(node["exec_type"])
                counters.append(_Counter(str(node["name"]), *about, nanoseconds(node["real_time"])))
        except MALFORMED as error:
            raise InputError(f"cannot read node {len(counters) + 1:,} of {source.name}: {cause(error)}") from None
        requests.append(_Request(counters, items.closed))
        at = items.at if items.closed else len(text)
    if [(len(each.counters), each.closed) for each in requests] == [(1, True)]:
        why = "benchmark_app for Python saves no more as average_counters in JSON; use detailed_counters, or CSV"
        raise InputError(f"{source.name} has only the first node: {why}")
    return _averaged(requests, source.name)


def read_log(source: ProfileText) -> Sheets:
    requests, text = list[_Request](), "".join(source.chunks)
    for at, line in enumerate(text.split("\n")):
        if LOG.search(line):
            requests.append(_Request())
        elif (found := _LOGGED.search(line)) and (time := _LOGGED_TIME.search(line)) and " cpu" in line:
            name, kernel = line[: found.start()].removeprefix("[ INFO ]").strip(), _LOGGED_KERNEL.search(line)
            try:
                mean_ns = nanoseconds(time[2], MILLISECOND if time[1] else MICROSECOND)
            except ValueError as error:
                raise source.bad_line(at, error) from None
            requests[-1].counters.append(_Counter(name, found[1], found[2], kernel[1] if kernel else "", mean_ns))
        elif "Total time:" in line:
            requests[-1].closed = True
    sheets = _averaged(requests, source.name)
    [sheet] = sheets.networks
    if len(counts := _LOGGED_COUNT.findall(text)) == 1:
        sheet.over = sheet.over._replace(inferences=int(counts[0]) or None)
    if shortened := [row for row in sheet.rows if row.name.endswith("...")]:
        sheet.notes.append("The log cuts names short. -report_type average_counters saves them whole.")
    for row in shortened:
        row.path = row.name.replace("/", " ").replace(".", " ").strip()
    return sheets


def _averaged(requests: list[_Request], name: str) -> Sheets:
    """Over the requests that ran. One that is cut off counts only if there is no other."""
    ran = [each for each in requests if any(counter.status == "EXECUTED" for counter in each.counters)]
    if not ran:
        why = "no layer in it ran" if requests and requests[-1].closed else "it is cut off before the first that ran"
        raise InputError(f"{name} has no layer's time: {why}")
    used = [each for each in ran if each.closed] or ran[:1]
    rows, totals = dict[tuple[str, int], Row](), Counter[tuple[str, int]]()
    for request in used:
        seen = Counter[str]()
        for each in request.counters:
            seen[each.name] += 1
            if each.status == "EXECUTED":
                totals[each.name, seen[each.name]] += each.mean_ns
            if each.status == "EXECUTED" or each.type not in _CONSTANT:
                rows.setdefault((each.name, seen[each.name]), _named(each.name, each.type, each.kernel))
    for key, total in totals.items():
        rows[key].times = LayerAverages(total // len(used))
    notes = [f"The means are over {len(used):,} requests, which may have run side by side."] * (len(used) > 1)
    if not requests[-1].closed:
        whole = plural(len(used), "request") if used[0].closed else plural(len(used[0].counters), "row")
        notes.append(f"The file has no total, and may be cut off after {whole}. All before that is counted.")
    sheet = Sheet(rows=list(rows.values()), over=NetworkAverages(partial=not used[0].closed), notes=notes, facts=_FACTS)
    return Sheets(software=_SOFTWARE, networks=[sheet])


def _named(name: str, type_: str, kernel: str) -> Row:
    """A node that OpenVINO adds is named after the two that it joins. It stands beside the first."""
    first, joins, _ = name.partition("_/")
    path = f"{first.rpartition('/')[0]}/{type_}" if joins and "/" in first else ""
    return Row(
        name, type_, "" if kernel.lower().startswith(("undef", "unknown", "none", "<none>")) else kernel, path=path
    )


def read_report(source: ProfileText) -> Sheets:
    """It has no layers, but tells how many inferences the counters beside it are of."""
    text = "".join(source.chunks)

    def figure(key: str) -> float | None:
        found = re.search(rf'(?m)(?:^|")(?:{key})"?\s?[;,\t:]\s?"?(\d{{1,12}}(?:[.,]\d{{1,20}})?)(?=["\s,;}}])', text)
        return number(found[1]) if found else None

    count = figure("total number of iterations|iterations_num")
    load_ms = figure(r"(?:compile model|load network) time \(ms\)|(?:compile_model|load_network)_time")
    over = NetworkAverages(int(count) if count else None, load_ns=round(load_ms * MILLISECOND) if load_ms else None)
    lacks = "It is benchmark_app's summary: give the file of its counters with it."
    sheet = Sheet(over=over, lacks=lacks)
    if mean_ms := figure(r"avg latency|Average latency \(ms\)|latency_avg"):
        sheet.notes.append(f"benchmark_app gives a mean of {duration(mean_ms * MILLISECOND)} for a whole inference.")
    return Sheets(software=_SOFTWARE, networks=[sheet])


class _Layer(NamedTuple):
    row: Row
    order: float
    read: dict[str, Tensor]
    """By port."""
    written: list[Tensor]


def read_graph(source: ProfileText) -> Sheets:
    return Sheets(software=_SOFTWARE, networks=[graph_of(source.chunks, source.name)])


def graph_of(chunks: Iterable[str], name: str) -> Sheet:
    """The text starts at `<net`, so it can declare no entities.

    What is made from constants alone is no layer. It has a time, but ran only once, as the model was compiled.
    """
    layers, edges, closed = dict[str, _Layer](), list[tuple[str, str, str]](), False
    try:
        for element in _outer_elements(chunks):
            if element.tag == "layer":
                layers[element.attrib["id"]] = _layer(element)
            elif element.tag == "edge":
                edges.append((element.attrib["from-layer"], element.attrib["to-layer"], element.attrib["to-port"]))
            closed = element.tag == "net"
    except MALFORMED as error:
        raise InputError(f"cannot read layer {len(layers) + 1:,} of {name}: {cause(error)}") from None
    sources: dict[str, dict[str, str]] = {id_: {} for id_ in layers}
    for source, target, port in edges:
        if source in layers and target in layers:
            sources[target][port] = source
    constants, places = set[str](), dict[str, int]()
    for id_, layer in sorted(layers.items(), key=lambda pair: pair[1].order):
        is_derived = sources[id_] and constants.issuperset(sources[id_].values())
        if layer.row.op in _CONSTANT or (is_derived and not layer.row.op.startswith(_EVER_NEW)):
            constants.add(id_)
        else:
            places[id_] = len(places)
    rows = []
    for id_ in places:
        layer, own = layers[id_], sources[id_]
        weights = [tensor for port, tensor in layer.read.items() if own.get(port) in constants]
        inputs = [places[source] for source in own.values() if source in places]
        rows.append(replace(layer.row, inputs=inputs, cost=_cost(layer, weights)))
    doubt = "Without all its connections, work that was done once on the weights may pass for layers."
    notes = [] if closed else [f"The graph is cut off or damaged after {plural(len(layers), 'layer')}. {doubt}"]
    lacks = "The graph has no times: save it with -pc, or give the file of the counters with it."
    over = NetworkAverages(partial=not closed)
    return Sheet(rows=rows, is_graph=True, over=over, notes=notes, lacks=lacks, facts=_FACTS)


def _outer_elements(chunks: Iterable[str]) -> Iterator[ElementTree.Element]:
    """The network's layers and edges, and then itself, as far as the text is whole. A loop's body is passed over."""
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(("start", "end"))
    depth = 0
    try:
        for chunk in chunks:
            parser.feed(chunk)
            for event, element in parser.read_events():  # type: ignore[misc]
                assert isinstance(element, ElementTree.Element)
                depth += 1 if event == "start" else -1
                if event == "end" and depth in (0, 2):
                    yield element
                    element.clear()
                if not depth:
                    return
    except ElementTree.ParseError:
        return


def _layer(element: ElementTree.Element) -> _Layer:
    data = {key: value for each in element.findall("data") for key, value in each.attrib.items()}
    written = list(map(_tensor, element.findall("output/port")))
    read = {port.get("id", ""): _tensor(port) for port in element.findall("input/port")}
    row = _named(element.attrib["name"], element.attrib["type"], data.get("primitiveType", ""))
    row.shapes = shapes_of(read.values(), written)
    if (time := data.get("execTimeMcs", "not_executed")) != "not_executed":
        row.times = LayerAverages(nanoseconds(time, MICROSECOND))
    order = data.get("execOrder", "")
    return _Layer(row, int(order) if order.isdecimal() else -1, read, written)


def _tensor(port: ElementTree.Element) -> Tensor:
    sizes = ((each.text or "").strip() for each in port.findall("dim")[:16])
    found = _PRECISION.match(precision := port.get("precision", "").lower())
    dtype = _TYPES.get(found[1], found[1]) + found[2] if found else "bool" * precision.startswith("bool")
    return Tensor(tuple(int(size) if size.isdecimal() else -1 for size in sizes), dtype)


def _cost(layer: _Layer, weights: list[Tensor]) -> Cost:
    """Of what OpenVINO has fused into a kernel of its own, only the bytes are known."""
    op, read, written = layer.row.op, list(layer.read.values()), layer.written
    if not (read and written and all(x.dtype and min(x.shape, default=1) > 0 for x in (*read, *written))):
        return UNKNOWN
    if op == "Reshape":
        return FREE
    if op == "Gather":  # It reads no more of its table than it writes.
        read[0] = read[0]._replace(held=min(read[0].elements, written[0].elements))
    flops = _flops(op, read, written[0])
    if (cost := counted(flops or 0, read, written, read[0].dtype)) == UNKNOWN:
        return UNKNOWN
    weights = [each for each in weights if each.dtype not in ("int32", "int64")]  # Those are axes and shapes.
    parameters, weight_bytes = sum(each.elements for each in weights), sum(each.bytes for each in weights)
    return cost._replace(flops=flops, parameters=parameters or None, weight_bytes=weight_bytes or None)


def _flops(op: str, read: list[Tensor], result: Tensor) -> int | None:
    first, is_matrix = read[0], min(len(read[0].shape), len(result.shape)) > 1 and len(read) > 1
    if op in _MOVING or op == "Gather":
        return 0
    if op in _FOR_EACH_ELEMENT:
        return _FOR_EACH_ELEMENT[op] * result.elements
    if op == "FullyConnected" and is_matrix:
        return 2 * result.elements * first.shape[-1]
    if op == "MatMul" and is_matrix:  # Either side may be transposed.
        return 2 * result.elements * first.shape[-1] * first.shape[-2] // result.shape[-2]
    if op == "Convolution" and is_matrix:
        return 2 * result.elements * read[1].elements // result.shape[1]
    if op == "Deconvolution" and is_matrix:
        return 2 * first.elements * read[1].elements // first.shape[1]
    if op == "ScaledDotProductAttention" and len(read) > 2 and all(len(each.shape) == 4 for each in read[:3]):
        keys = read[1].shape[-2] if first.shape[1] == read[1].shape[1] == result.shape[1] else None
        return keys and attention(first.elements // first.shape[-1], keys, first.shape[-1], read[2].shape[-1])
    return None
