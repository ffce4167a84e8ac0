"""What `trtexec` saves: its profile, its times, its layer information, and the table in its log."""

import json
import math
import re
from typing import Any

from layerscope_protocol.averages import LayerAverages, NetworkAverages
from layerscope_protocol.costs.cost import LARGEST, UNKNOWN, Cost
from layerscope_protocol.costs.tensors import FREE, SOFTMAX, Tensor, counted, dtype_named
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import ProfileText
from layerscope_server.importers.logs import BETWEEN
from layerscope_server.importers.reading import MALFORMED, Items, cause, nanoseconds, number
from layerscope_server.importers.sheets import Row, Sheet, Sheets, Timed, shapes_of
from layerscope_server.text import duration, plural

_FIRST_KEY = r'"count" : \d+ \}|"(?:count|name|averageMs)"(?=(?s:.){0,1500}?"timeMs"\s*:)'
PROFILE = re.compile(rf"\[{BETWEEN}\{{{BETWEEN}(?:{_FIRST_KEY})")
TIMES = re.compile(rf'\[{BETWEEN}\{{(?=[^{{}}]{{0,1500}}"startComputeMs"\s*:)')
LAYERS = re.compile(rf'\{{(?:{BETWEEN}"Bindings"\s*:\s*\[[^\]]{{0,1000}}\],)?{BETWEEN}"Layers"\s*:\s*\[')
LOG = re.compile(r"=== Profile \((\d{1,12}) iterations ?\) ===")
REMARKS = re.compile(r"Selected Device: ([^\n]{1,100})|GPU Compute Time: min = [^\n]{1,200}?mean = ([\d.]{1,20}) ms")

_SOFTWARE, _BACKEND, _WARMUP_NS = "TensorRT profile", "cuda", 200_000_000
_FACTS = {"runtime": "TensorRT"}
_NAME = re.compile(r'^([\s,]{0,9}\{ "name" : )"(.*)"(, "timeMs" : )', re.MULTILINE)
_DECIMAL_COMMA = re.compile(r'((?:Ms|percentage)" : \d+),(?=\d)')
_NOT_A_NUMBER = re.compile(r'("percentage" : )-?nan[()a-z]*')
_STAMP = re.compile(r"^\[[\d/:-]+\] \[I\]")
_COPY = re.compile(r"Reformatting CopyNode for (?:Input|Output) Tensor \d+ to ")
_OPERATOR = re.compile(r"(?:.*/)?(?:node_of_)?([A-Z][A-Za-z]+(?:[23]D|V\d)?)(?:_+\d+)?")
_HEAVY = re.compile(r"Conv|Gemm|MatMul")
_TYPE = re.compile(r"\b(?:fp\d+|bf16|bfloat16|float|half|u?int\d+|bool)\b")
_WORK = {"H2d": "copy to the device", "D2h": "copy from the device"}


def read_profile(source: ProfileText) -> Sheets:
    text = _NAME.sub(lambda found: found[1] + _quoted(found[2]) + found[3], "".join(source.chunks))
    items, count, rows = Items(_NOT_A_NUMBER.sub(r"\g<1>0", _DECIMAL_COMMA.sub(r"\1.", text)), 1), None, []
    try:
        for item in items:
            if "count" in item:
                count = int(number(item["count"]))
            else:
                rows.append(_row(str(item["name"]), nanoseconds(item["averageMs"]), item.get("medianMs")))
    except MALFORMED as error:
        raise InputError(f"cannot read layer {len(rows) + 1:,} of {source.name}: {cause(error)}") from None
    over = NetworkAverages(count or None, partial=not items.closed)
    sheet = Sheet(rows=rows, over=over, notes=items.ending(plural(len(rows), "layer")), facts=_FACTS)
    sheet.lacks = "" if items.closed else "It is cut off."
    return Sheets(software=_SOFTWARE, networks=[sheet])


def _quoted(name: str) -> str:
    """`trtexec` escapes nothing, but a program that has saved the file again does."""
    try:
        return json.dumps(json.loads(f'"{name}"'))
    except ValueError:
        return json.dumps(name)


def _row(name: str, mean_ns: int, median_ms: object) -> Row:
    row = _named(name)
    row.times = LayerAverages(mean_ns, p50_ns=None if median_ms is None else nanoseconds(median_ms), device=True)
    return row


def _named(name: str) -> Row:
    """A fused layer stands where its heaviest part did, and a copy beside the layer that it serves."""
    served = _COPY.sub("", name, count=1)
    if served.startswith("{ForeignNode["):
        op, path = "Myelin", f"ForeignNode({served[13:].removesuffix(']}')})"
    else:
        parts = [part.strip("() ") for part in re.split(r" \+ | \|\| |PWN\(|, ", served)]
        operators = [found for part in parts if len(part) < 1000 and (found := _OPERATOR.fullmatch(part))]
        main = max(operators, key=lambda found: (bool(_HEAVY.match(found[1])), "/" in found[0]), default=None)
        op = "PointWise" if served.startswith("PWN(") else main[1] if main else ""
        path = next((part for part in (main[0] if main else "", *parts) if "/" in part), served)
    if served != name:
        around = "" if op == "Myelin" or "(" in path else path[: max(map(path.rfind, "./")) + 1]
        op, path = "Reformat", f"{around}Reformat" if around else f"Reformat({served})"
    return Row(name, op, _BACKEND, path=path)


def read_log(source: ProfileText) -> Sheets:
    """Each table is a network. The lines before one tell of its device and its latency."""
    text, sheets, remarks, line = "".join(source.chunks), [], "\n".join(source.remarks), source.lines_before + 1
    _, *pieces = LOG.split(text)
    for count, table in zip(pieces[::2], pieces[1::2], strict=True):
        lines = [_STAMP.sub("", each, count=1).strip() for each in table.split("\n")]
        sheets.append(sheet := _table(lines, int(count)))
        if not sheet.rows:
            raise InputError(f"the profile at line {line:,} of {source.name} has no layers: it is cut off, or empty")
        for device, mean_ms in REMARKS.findall(remarks + table * (len(pieces) == 2)):
            sheet.facts = {**sheet.facts, "device": device.strip()} if device else sheet.facts
            if mean_ms.replace(".", "", 1).isdecimal():
                took = duration(float(mean_ms) * 1e6)
                sheet.notes.append(f"trtexec gives a mean of {took} on the GPU for a whole inference.")
        remarks, line = table, line + len(lines) - 1
    return Sheets(software=_SOFTWARE, networks=sheets)


def _table(lines: list[str], count: int) -> Sheet:
    """The name comes first up to release 8.5, and last since. Older ones have no median."""
    header = next((line for line in lines if "Layer" in line and "Avg" in line), "")
    columns, name_first, rows, closed = 3 + ("Median" in header), header.startswith("Layer"), [], False
    whole = lines if "Total" in lines[-1] else lines[:-1]  # The last has no line's end, so it may be cut off.
    for line in whole[lines.index(header) + 1 :] if header else ():
        words = line.rsplit(None, columns) if name_first else line.split(None, columns)
        if len(words) <= columns:
            continue
        name, (total, mean, *others) = (words[0], words[1:]) if name_first else (words[-1], words[:-1])
        try:
            # The total has two decimals and the mean four, so from 100 runs on the total says more.
            mean_ns, _ = nanoseconds(total) // count if count > 100 else nanoseconds(mean), number(mean)
            row = _row(name, mean_ns, others[0] if others[1:] else None)
        except ValueError:
            continue  # another line of the log
        if closed := name == "Total":
            break
        rows.append(row)
    notes = [] if closed else [f"The table is cut off after {plural(len(rows), 'layer')}. All before that is counted."]
    return Sheet(rows=rows, over=NetworkAverages(count or None, partial=not closed), notes=notes, facts=_FACTS)


def read_times(source: ProfileText) -> Sheets:
    """An inference is a query's time on the GPU. Its ends are rounded to six digits, so its length is given apart."""
    items, spans, starts = Items(_DECIMAL_COMMA.sub(r"\1.", "".join(source.chunks)), 1), [], []
    try:
        for item in items:
            start = _moment(item["startComputeMs"])
            spans.append(Timed(start, nanoseconds(item["computeMs"])))
            for thread, (key, name) in enumerate(_WORK.items(), 1):
                if took := nanoseconds(item.get(f"{key.lower()}Ms", 0)):
                    spans.append(Timed(_moment(item[f"start{key}Ms"]), took, name, thread, device=True))
            if "startEnqMs" in item:
                since, until = _moment(item["startEnqMs"]), _moment(item["endEnqMs"])
                spans.append(Timed(since, max(until - since, 0), "enqueue", len(_WORK) + 1))
            starts.append(start)
    except MALFORMED as error:
        raise InputError(f"cannot read query {len(starts) + 1:,} of {source.name}: {cause(error)}") from None
    notes = [
        "An inference is a query's time on the GPU, without its copies.",
        *items.ending(plural(len(starts), "run")),
    ]
    if 0 < (early := sum(start < _WARMUP_NS for start in starts)) < len(starts):
        notes.append(f"trtexec's usual warm-up of 200 ms is in the file: --warmup {early} leaves it out.")
    lacks = "For layer times, give the file of --exportProfile with this one." if starts else "It is cut off."
    return Sheets(software=_SOFTWARE, networks=[Sheet(spans=spans, notes=notes, lacks=lacks, facts=_FACTS)])


def _moment(milliseconds: object) -> int:
    """The first may be just before the clock's start."""
    return 0 if str(milliseconds).startswith("-") else nanoseconds(milliseconds)


def read_layers(source: ProfileText) -> Sheets:
    text = "".join(source.chunks)
    items, rows, makers = Items(text, text.index("[", text.index('"Layers"')) + 1), list[Row](), dict[str, list[int]]()
    try:
        for item in items:
            row = _named(item) if isinstance(item, str) else _detailed(item)
            if not isinstance(item, str):
                # Several layers write into one tensor where a concatenation has been optimised away.
                row.inputs = [maker for each in item.get("Inputs", ()) for maker in makers.get(each["Name"], ())[-64:]]
                for each in item.get("Outputs", ()):
                    makers.setdefault(each["Name"], []).append(len(rows))
            rows.append(row)
    except MALFORMED as error:
        raise InputError(f"cannot read layer {len(rows) + 1:,} of {source.name}: {cause(error)}") from None
    notes = items.ending(f"the description of {plural(len(rows), 'layer')}")
    if rows and not makers:
        notes.append("For shapes, connections and costs, build the engine with --profilingVerbosity=detailed.")
    lacks = "Layer information has no times: give the file of --exportProfile with it."
    sheet = Sheet(rows=rows, is_graph=True, notes=notes, lacks=lacks, facts=_FACTS)
    return Sheets(software=_SOFTWARE, networks=[sheet])


def _detailed(layer: dict[str, Any]) -> Row:
    row = _named(str(layer["Name"]))
    row.op = str(layer.get("ParameterType") or layer.get("LayerType") or row.op)
    read, written = ([_tensor(each) for each in layer.get(key, ())] for key in ("Inputs", "Outputs"))
    row.shapes = shapes_of(read, written)
    if read and written and all(each.dtype and min(each.shape, default=0) >= 0 for each in (*read, *written)):
        row.cost = _cost(layer, row.op, read, written)
    return row


def _tensor(described: dict[str, Any]) -> Tensor:
    dtype = _dtype(described.get("Datatype") or described.get("Format/Datatype"))
    return Tensor(tuple(map(int, described.get("Dimensions", [-1])[:16])), dtype)


def _dtype(text: object) -> str:
    return dtype_named(found[0]) if (found := _TYPE.search(str(text).lower())) else ""


def _cost(layer: dict[str, Any], op: str, read: list[Tensor], written: list[Tensor]) -> Cost:
    """Of what TensorRT has compiled into a kernel of its own, only the bytes are known."""
    if op in ("NoOp", "Constant"):
        return FREE
    held = {key: layer[key] for key in ("Weights", "Bias") if isinstance(layer.get(key), dict)}
    weights = {key: Tensor((int(each["Count"]),), _dtype(each["Type"]) or "float32") for key, each in held.items()}
    first, result, flops = read[0], written[0], None
    count = weights["Weights"].elements if "Weights" in weights else 0
    if op in ("Convolution", "FullyConnected") and count and layer.get("OutMaps"):
        flops = 2 * result.elements * count // int(layer["OutMaps"])
    elif op == "Deconvolution" and count and len(first.shape) > 1 and first.shape[1]:
        flops = 2 * first.elements * count // first.shape[1]
    elif op == "Pooling" and "WindowSize" in layer:
        flops = result.elements * math.prod(map(int, layer["WindowSize"][:3]))
    elif op in ("Reformat", "Shuffle", "Slice", "Padding", "Concatenation"):
        flops = 0
    elif op in ("Scale", "ElementWise", "Activation", "SoftMax"):
        flops = result.elements * (SOFTMAX if op == "SoftMax" else 1)
    cost = counted(flops or 0, [*read, *weights.values()], written, first.dtype)
    parameters = sum(each.elements for each in weights.values())
    if cost == UNKNOWN or not 0 <= parameters <= LARGEST:
        return UNKNOWN
    weight_bytes = sum(each.bytes for each in weights.values())
    return cost._replace(flops=flops, parameters=parameters or None, weight_bytes=weight_bytes or None)
