"""The operator profile of LiteRT's (TensorFlow Lite's) `benchmark_model`: as text, pasted text or CSV."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import NamedTuple

from layerscope_protocol.averages import LayerAverages, NetworkAverages
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import ProfileText
from layerscope_server.importers.reading import (
    MICROSECOND,
    Columns,
    cells,
    header_pattern,
    nanoseconds,
    number,
    spellings,
)
from layerscope_server.importers.sheets import Row, Sheet, Sheets
from layerscope_server.text import duration, plural

_LOADING, _RUNS = "Profiling Info for Benchmark Initialization", "Operator-wise Profiling Info for Regular Benchmark"
_HEADER = re.compile(r"(?:\[node type\]\s{0,40}|node type {0,40})\[?(?:start|first)\b")
_CSV = re.compile(
    header_pattern("node type|start|first|avg[ _]ms|(?:cdf)?%|mem KB|times called|name", "node type", "name")
)
_OPENINGS = rf"(?:INFO: )?(?:{_LOADING}|{_RUNS})", "(?<!=)={3,200} Run Order ={3}", _HEADER.pattern
OPENING = re.compile(f'"?(?:{"|".join(_OPENINGS)})|{_CSV.pattern}')
MARKS = "Profiling Info for", "Run Order", *spellings("node type")
REMARKS = re.compile(r"Graph: \[([^\n]{1,500})\]|Inference timings in us: Init: (\d+)[^\n]{0,200}\(avg\): ([\d.e+]+)")

_TITLE = re.compile(r"=== (Run Order|Top by|Summary by)")
_PART = re.compile(r"(Primary graph|Subgraph) \(.*profile:|Delegate internal:")
_FOOTER = re.compile(r"Timings \(microseconds\): (count=.*)")
_FIELD = re.compile(r"([a-z]{3,5})=(\d+(?:[.,]\d+)?(?:e\+\d+)?)")
_CONTROL_FLOW = re.compile(r"(?:STABLEHLO_)?(?:WHILE|IF|CASE|CALL_ONCE|COMPOSITE)\b")
_DELEGATE = re.compile(r"(?:TfLite)?(\w{0,40}?)Delegate\w*|DELEGATE")
_NUMBERED = re.compile(r"\[(?:Builtin|Delegate)\]:\d*")
_INSIDE = "DelegateOpInvoke"
_ROUNDING_NS, _ROUNDING_SHARE = 500, 0.00001  # of a time and of a percentage with three decimals
_NEEDED = "avg_ms", "%", "cdf%", "times called", "name"
_Fields = tuple[str, str, str, str, str]
"""A row's type, mean, share, calls and name."""
_MISFIT = "", "", "", "", ""


class _Node(NamedTuple):
    type: str
    call_ns: int
    share: float
    calls: int
    """In a run, rounded down."""
    name: str


@dataclass(slots=True)
class _Table:
    """Of the primary graph, a subgraph, or what the delegates did inside."""

    part: str
    nodes: list[_Node] = field(default_factory=list)
    footer: dict[str, float] = field(default_factory=dict)
    closed: bool = False


@dataclass(slots=True)
class _Benchmark:
    tables: list[_Table] = field(default_factory=list)
    remarks: list[tuple[str, str, str]] = field(default_factory=list)


def read(source: ProfileText) -> Sheets:
    """Each benchmark in a log is a network."""
    benchmarks = _scan([*source.remarks, *"".join(source.chunks).split("\n")], source)
    sheets = [_sheet(each) for each in benchmarks if any(table.nodes for table in each.tables)]
    if not sheets:
        raise InputError(f"{source.name} has no operator's time: it ends before the table of the regular runs")
    return Sheets(software="LiteRT profile", networks=sheets)


def _scan(lines: list[str], source: ProfileText) -> list[_Benchmark]:
    """Only a `Run Order` table has every node. The others repeat some."""
    benchmarks, remarks = [_Benchmark()], list[tuple[str, str, str]]()
    is_loading, title, part = False, "Run Order", ""
    split: Callable[[str], _Fields | None] | None = None
    try:
        for at, line in enumerate(lines):
            line, tables, is_last = line.strip(" ").removeprefix("INFO:"), benchmarks[-1].tables, at + 1 == len(lines)
            if "%" in line and split and (found := split(line)):
                tables[-1].nodes += [_node(*found)] if not is_last or _has_its_end(found[-1]) else []
            elif _LOADING in line or _RUNS in line:
                is_loading, title, part, split = _LOADING in line, "Run Order", "", None
                benchmarks += [_Benchmark()] * bool(tables)
            elif heading := _TITLE.search(line):
                title, split = heading[1], None
                for table in tables[-1:]:
                    table.closed = True
            elif "node type" in line.lower():
                if title == "Run Order" and not is_loading and (split := _splitter(line)):
                    benchmarks += [_Benchmark()] * bool(tables and part in ("", "Primary graph"))
                    benchmarks[-1].tables.append(_Table(part))
                    benchmarks[-1].remarks += remarks
                    remarks = []
            elif named := _PART.match(line.lstrip('" \t')):
                part = named[1] or _INSIDE
            elif (footer := _FOOTER.search(line)) and tables and not is_loading and not is_last:
                tables[-1].footer = {key: number(value) for key, value in _FIELD.findall(footer[1][:300])}
                tables[-1].closed, split = True, None
            else:
                remarks += REMARKS.findall(line)
    except ValueError as error:
        raise source.bad_line(at - len(source.remarks), error) from None
    return benchmarks


def _has_its_end(name: str) -> bool:
    """Of a last line with no line's end. Even so, its index may lack a digit."""
    return name.rpartition(":")[2].isdecimal()


def _splitter(header: str) -> Callable[[str], _Fields | None] | None:
    if _HEADER.search(header):
        return functools.partial(_split_text, before=2 + ("start" in header))
    if found := _CSV.search(header):
        return functools.partial(_split_csv, columns=Columns(found[0], "node type", *_NEEDED))
    return None


def _is_share(word: str) -> bool:
    return word.endswith("%") and word[0].isdigit()


def _split_text(line: str, before: int) -> _Fields | None:
    """Types and names hold spaces, so it goes by the two percentages."""
    words = line.split()
    at = next((at for at in range(before + 1, len(words) - 4) if all(map(_is_share, words[at : at + 2]))), None)
    if at is None:
        return None
    return " ".join(words[: at - before]), words[at - 1], words[at], words[at + 3], " ".join(words[at + 4 :])


def _split_csv(line: str, columns: Columns) -> _Fields | None:
    """A name's commas have become tabs. Those of a type have stayed, and a spreadsheet takes them for separators."""
    row = cells(line, columns.separator)
    for each in columns.readings(row):
        if _is_share(each["%"]) and _is_share(each["cdf%"]) and each["name"]:
            type_, name = each["nodetype"].replace(columns.separator, ","), each["name"].replace("\t", ",")
            return type_, each["avgms"], each["%"], each["timescalled"], name
    return _MISFIT if sum(_is_share(cell.strip()) for cell in row) > 1 else None


def _node(type_: str, mean: str, share: str, calls: str, name: str) -> _Node:
    if not name:
        raise ValueError("its cells do not fit the header")
    return _Node(type_, nanoseconds(mean), number(share) / 100, int(number(calls)), name)


def _sheet(benchmark: _Benchmark) -> Sheet:
    first, *others = tables = [table for table in benchmark.tables if table.nodes]
    count, notes = int(first.footer.get("count", 0)), []
    rows = _rows(first, 1)
    if is_summed := all(_NUMBERED.fullmatch(node.name) for node in first.nodes):
        count, rows = _summed(first)
        notes.append("This table does not count its runs, so they are told from the calls of its first nodes.")
        first.footer = {}
    for part, is_host in ("Subgraph", _CONTROL_FLOW.match), (_INSIDE, _DELEGATE.fullmatch):
        inside = [
            row
            for table in others
            if (table.part == _INSIDE) == (part == _INSIDE)
            for row in _rows(table, table.footer.get("count", count) / count if count else 1)
        ]
        # A loop inside a loop has its time in a further subgraph.
        rows = _nested(rows, [row for row in rows if is_host(row.op)], [x for x in inside if not is_host(x.op)])
    if not tables[-1].closed:
        notes.append(f"The table may be cut off: nothing follows its {plural(len(tables[-1].nodes), 'row')}.")
    elif not count and not is_summed:
        notes.append("The file ends before the line that says how many runs there were.")
    least, most = (first.footer.get(key, first.footer.get("curr")) for key in ("min", "max"))
    limits = [None if each is None else round(each * MICROSECOND) for each in (least, most)]
    over, name = NetworkAverages(count or None, None, limits[0], limits[1], partial=not first.closed), ""
    for graph, load_us, mean_us in benchmark.remarks:
        name = PurePath(graph).stem or name
        if re.fullmatch(r"\d{1,12}(\.\d+)?(e\+0\d)?", mean_us) and len(load_us) < 13:
            over = over._replace(load_ns=nanoseconds(load_us, MICROSECOND))
            notes.append(f"benchmark_model gives a mean of {duration(float(mean_us) * 1e3)} for a whole inference.")
    return Sheet(name=name, rows=rows, over=over, notes=notes, facts={"runtime": "LiteRT"})


def _rows(table: _Table, rate: float) -> list[Row]:
    """`rate` is the share of the inferences in which this table's graph ran."""
    surest = max(table.nodes, key=lambda node: (node.calls == 1, node.share))
    whole_ns = table.footer.get("avg", table.footer.get("curr", 0)) * MICROSECOND
    whole_ns = whole_ns or (surest.call_ns * surest.calls / surest.share if surest.share else 0)
    rows = []
    for node in table.nodes:
        mean_ns, calls, by_share = float(node.call_ns * node.calls), float(node.calls), node.share * whole_ns
        # The calls are rounded down, so for a node that runs only sometimes, just its percentage is right.
        if whole_ns and abs(by_share - mean_ns) > _ROUNDING_NS * node.calls + 10 * _ROUNDING_SHARE * whole_ns:
            mean_ns, calls = by_share, max(by_share / node.call_ns if node.call_ns else 0, node.calls)
        elif whole_ns and _ROUNDING_SHARE * whole_ns < _ROUNDING_NS * (node.calls - 1):
            mean_ns = by_share  # which then has the more digits
        rows.append(row := _named(node))
        row.times = LayerAverages(round(mean_ns * rate), round(calls * rate, 6) or 1)
    return rows


def _summed(table: _Table) -> tuple[int, list[Row]]:
    """The table of the compiled-model API: its calls are over all runs, and its footer counts nodes.

    All graphs share it. A node that follows a loop or a branch, and runs more or less often, is taken to be inside.
    """
    nodes, whole_ns = table.nodes, table.footer.get("curr", 0) * MICROSECOND
    outside = next((at + 1 for at, node in enumerate(nodes) if _CONTROL_FLOW.match(node.type)), len(nodes))
    count, rows, inside = max(min(node.calls for node in nodes[:outside]), 1), list[Row](), list[Row]()
    for at, node in enumerate(nodes):
        index = node.name.partition(":")[2]
        is_finer = 0 < _ROUNDING_SHARE * whole_ns < _ROUNDING_NS * node.calls
        total_ns = node.share * whole_ns if is_finer else node.call_ns * node.calls
        row = _named(node._replace(name=f"{node.type}:{index}", type=node.type.removeprefix("Delegate/")))
        row.times = LayerAverages(round(total_ns / count), round(node.calls / count, 6) or 1)
        if at < outside or node.calls == count:
            rows.append(row)
        elif not _CONTROL_FLOW.match(row.op):
            inside.append(row)
    return count, _nested(rows, [row for row in rows if _CONTROL_FLOW.match(row.op)], inside)


def _named(node: _Node) -> Row:
    """A name is a node's outputs and its index, as in `[a/b;a/c, d]:7`, or `Delegate/`, a kernel and an index."""
    if node.name.startswith("Delegate/"):
        kernel = node.name.removeprefix("Delegate/")
        op = kernel.rpartition(":")[0] if node.type == _INSIDE else node.type
        return Row(node.name, op.partition(" (")[0], "delegate", path=kernel.replace("/", " ").replace(".", " "))
    delegate = _DELEGATE.fullmatch(node.type)
    output = re.split(r"[;,\]]", node.name.removeprefix("["), maxsplit=1)[0]
    path = output if "/" in output else node.name.replace(".", "_").replace("/", "_")
    return Row(node.name, node.type, (delegate[1] or "delegate") if delegate else "cpu", path=path)


def _nested(rows: list[Row], hosts: list[Row], inside: list[Row]) -> list[Row]:
    """The file does not say which of several hosts ran what, so those become one layer."""
    if not hosts or not inside:
        return rows + inside
    host, *others = hosts
    if others:
        times = [each.times for each in hosts if each.times]
        host.name = host.path = f"{plural(len(hosts), 'node')} ({', '.join(dict.fromkeys(x.op for x in hosts))})"
        host.times = LayerAverages(sum(each.mean_ns for each in times), sum(each.calls for each in times))
    gone = set(map(id, others))
    moved = {at: new for new, at in enumerate(at for at, row in enumerate(rows) if id(row) not in gone)}
    kept = [row for row in rows if id(row) not in gone]
    place = next(at for at, row in enumerate(kept) if row is host)
    kept = [row if row.parent is None else replace(row, parent=moved[row.parent]) for row in kept]
    return kept + [replace(row, parent=place) for row in inside]
