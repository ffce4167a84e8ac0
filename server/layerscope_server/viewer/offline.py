"""The viewer as one file that works offline, with the answers that its pages need in place of a server."""

import base64
import dataclasses
import hashlib
import importlib.resources
import json
import re
from collections.abc import Sequence
from typing import Any, TextIO
from urllib.parse import urlencode

from layerscope_server.query.conditions import Condition
from layerscope_server.query.grouping import BY_LAYER, Grouping
from layerscope_server.query.percentiles import EXACT_BELOW
from layerscope_server.query.selection import Selection
from layerscope_server.store.networks import names_in
from layerscope_server.viewer.descriptions import listed
from layerscope_server.viewer.open_recordings import without_folders
from layerscope_server.viewer.page_json import encode
from layerscope_server.viewer.pages import MOST_SERIES, Pages, Where, open_pages

# What tells one answer from another. viewer/static/api.js has the same list.
_DISTINGUISHING = ("network", "by", "number", "layered", "offset", "where")
_MOST_NETWORKS = 50
_MOST_PAGES = 6  # of a network's layers, at 600 kB each
_SLOWEST = 8
_MOST_SLICES, _MOST_SLICED_TIMES = 200, 60_000  # with which the layers follow the zoom. The second is over all layers.
_MOST_FILTERED = 20_000  # rows of layers, over all the values of the attribute that a file can be narrowed to
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 40, 4_000_000


class OfflineReport:
    """The answers that one selection's pages need, with a sample of its inferences."""

    def __init__(
        self, pages: Pages, grouping: Grouping = BY_LAYER, warmup: int = 0, percentiles: str | None = None
    ) -> None:
        about = pages.about()
        name = f"file-{hashlib.sha256(encode(about)).hexdigest()[:8]}" if about["state"] == "file" else pages.name
        self.answers: dict[str, Any] = {}
        self.samples: dict[str, list[int]] = {}
        self.listed = listed(name, pages.selection.sources) | {"network_names": names_in(pages.selection.sources)}
        self.by, self.warmup = grouping.by, warmup
        self._grouping = dataclasses.replace(grouping, split=None, layers=())
        self._pages, self._name = pages, name
        self._sample_bytes = 0
        everything = about["networks"]
        networks = about["networks"] = everything[:_MOST_NETWORKS]
        self._percentiles, self._split, self._about = percentiles or pages.percentiles, grouping.split, about
        self._is_small = about["spans"] < EXACT_BELOW
        """Slices and filters each take a pass over the spans."""
        self.answers[f"recordings/{name}"] = about | {"exports": []}
        for network in [network["id"] for network in networks] or [None]:
            report, work = self._add_overview(network, ())
            if len(everything) > len(networks):
                report["notes"].append(f"This file has {len(networks)} of the {len(everything):,} networks.")
            values = work.get("splits", [])
            if self._is_small and values[1:] and len(networks) * len(values) * report["total"] < _MOST_FILTERED:
                for value in values:
                    self._add_overview(network, tuple(map(Condition.parse, value["where"])))
                    value["held"] = True
        counters = sorted(report["counters"]["rows"], key=lambda row: (row["min"] == row["max"], not row["samples"]))
        self._add("counters", ids=[counter["id"] for counter in counters[:MOST_SERIES]])
        ran = [network["id"] for network in networks if network["inferences"]]
        for network in ran:
            self._add_sample(network, max(1, min(_SLOWEST, _MOST_SAMPLES // len(ran) - 2)))

    def _add_overview(self, network: int | None, where: Where) -> tuple[dict[str, Any], dict[str, Any]]:
        """Gives its report, and what it has of attributes."""
        asked: dict[str, Any] = {"network": network, "where": where}
        for by in dict.fromkeys(("layer", self.by)):
            report = self._add_paged("report", by=by, percentiles=self._percentiles, **asked)
            if by == "layer":
                times = _MOST_SLICED_TIMES // len(self._about["networks"] or [None]) // max(report["total"], 1)
            if self._is_small and report["inferences"]["with_layers"] and times > 1 and not report["averages"]:
                self._add_paged(
                    "slices", by=by, columns=min(times // (1 + 3 * bool(where)) or 1, _MOST_SLICES), **asked
                )
        for question in "distributions", "tree":
            self._add_paged(question, **asked)
        if self._is_small and not where:
            self._keep("costs", self._pages.costs_by(self._grouping, network, self.warmup, ()), by=self.by, **asked)
        if where:
            self._add("latency", warmup=self.warmup, **asked)
        work = self._add("work", warmup=self.warmup, split=self._split, **asked) if self._about["attributes"] else {}
        if work.get("plotted"):
            self._add("scatter", warmup=self.warmup, key=work["plotted"], **asked)
        return report, work

    def _add(self, question: str, **given: Any) -> dict[str, Any]:
        return self._keep(question, getattr(self._pages, question)(**given), **given)

    def _keep(self, question: str, answer: dict[str, Any], /, **given: Any) -> dict[str, Any]:
        named = given | {"where": "\n".join(map(str, given.get("where", ()))) or None}
        pairs = [(name, named[name]) for name in _DISTINGUISHING if named.get(name) is not None]
        query = urlencode(pairs, safe="*").replace("~", "%7E")  # as a browser spells it
        self.answers[f"recordings/{self._name}/{question}{'?' * bool(query)}{query}"] = answer
        return answer

    def _add_paged(self, question: str, **given: Any) -> dict[str, Any]:
        first = last = self._add(question, warmup=self.warmup, **given)
        for _ in range(1, _MOST_PAGES):
            if last["next"] is not None:
                last = self._add(question, warmup=self.warmup, offset=last["next"], **given)
        last["next"] = None
        return first

    def _add_sample(self, network: int, slowest: int) -> None:
        """The median, the slowest and the first."""
        points = self._add("latency", network=network, warmup=self.warmup)["points"]
        numbers = self.samples[f"{self._name}/{network}"] = []
        if not points or self._is_full():
            return
        median = self._add("inference", network=network, warmup=self.warmup)
        self._sample_bytes += len(encode(median))
        ranked = [point["number"] for point in sorted(points, key=lambda point: -point["max_ns"])[:slowest]]
        first = self._pages.first_number(network, self.warmup)
        for number in dict.fromkeys([*ranked, first, median["number"]]):
            if not self._is_full():
                inference = self._add("inference", network=network, number=number)
                self._sample_bytes += len(encode(inference))
                if inference["layered"] and not median["layered"]:
                    median = self._add("inference", network=network, warmup=self.warmup, layered=1)
                self._add("explain", network=network, number=number, warmup=self.warmup)
                numbers.append(number)

    def _is_full(self) -> bool:
        return self._sample_bytes > _MOST_SAMPLE_BYTES or sum(map(len, self.samples.values())) >= _MOST_SAMPLES


def offline_report(selection: Selection, grouping: Grouping, *, exact: bool) -> OfflineReport:
    # The file is for passing on, so it does not say where its source was kept.
    with open_pages(dataclasses.replace(without_folders(selection), warmup=None)) as pages:
        return OfflineReport(pages, grouping, selection.warmup or 0, "exact" if exact else "approximate")


def write(reports: Sequence[OfflineReport], file: TextIO) -> None:
    static = importlib.resources.files("layerscope_server") / "viewer" / "static"
    texts = {path.name: path.read_text("utf-8") for path in sorted(static.iterdir(), key=str) if path.is_file()}
    embedded = {
        "recordings": [report.listed for report in reports],
        "answers": {key: answer for report in reports for key, answer in report.answers.items()},
        "samples": {key: numbers for report in reports for key, numbers in report.samples.items()},
        "by": reports[0].by,
        "warmup": reports[0].warmup,
    }
    # With no `<` in it, no name can end the element that holds it. ASCII is right in any terminal's encoding.
    data = json.dumps(json.loads(encode(embedded)), separators=(",", ":")).replace("<", "\\u003c")
    texts["dagre.esm.js"] += texts["dagre.esm.js.LEGAL.txt"]  # Its licence goes with every copy.
    imports = json.dumps({"imports": {name: _module(text) for name, text in texts.items() if name.endswith(".js")}})
    start = 'import "main.js";'
    sheets = "".join(
        f'<link rel="stylesheet" href="{_data_url("text/css", texts[name])}">'
        for name in re.findall(r'href="static/(\w+\.css)"', texts["index.html"])
    )
    policy = (
        f"default-src 'none'; script-src data: {_digest(imports)} {_digest(start)}; style-src data:; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n{sheets}\n'
        f'<script type="importmap">{imports}</script>\n<script type="module">{start}</script>\n'
        f'<script type="application/json" id="embedded">{data}</script>\n</head>'
    )
    file.write(re.sub(r'.*"static/.*\n', "", texts["index.html"]).replace("</head>", head))


def _module(text: str) -> str:
    """A module at a data URL has no folder, so it names the others through the import map."""
    return _data_url("text/javascript", text.replace('from "./', 'from "'))


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};charset=utf-8;base64,{base64.b64encode(text.encode()).decode()}"


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
