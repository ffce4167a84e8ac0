"""Random streams with everything that makes commands disagree, and their figures, worked out the plain way."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

from tests.streams import Stream

LAYERS = {"outer": ["conv", "relu", "pool"], "inner": ["embed", "dense"]}
OPS = {"conv": "MatMul", "relu": "Relu", "pool": "Relu", "embed": "Gather", "dense": "MatMul"}
NAMED = ["fetch", "copy"]


@dataclass(eq=False)
class Span:
    kind: str
    name: str
    start: int
    end: int
    device: bool = False
    failed: bool = False
    late: bool = False
    """It is sent after its parent has ended."""
    children: list = field(default_factory=list)
    guid: int = 0

    @property
    def duration(self):
        return self.end - self.start

    @property
    def self_time(self):
        counted = [child for child in self.children if not child.device or self.kind == "inference"]
        total, reached = 0, self.start
        for child in sorted(counted, key=lambda child: child.start):
            total += max(min(child.end, self.end) - max(child.start, reached), 0)
            reached = max(reached, child.end)
        return self.duration - total

    def inside(self):
        """What belongs to it, which ends at another inference."""
        for child in self.children:
            yield child
            yield from () if child.kind == "inference" else child.inside()

    def everything(self):
        yield self
        for child in self.children:
            yield from child.everything()


class World:
    """`pieces` are the stream, cut at random places, also in the middle of inferences."""

    def __init__(self, seed, inferences=12):
        self._random = chance = random.Random(seed)
        self._lateness = chance.choice([0, 0.1, 0.5])
        self.roots, now = [], 1000
        for _ in range(inferences):
            length = chance.choice([2000, 2001, 50_000, chance.randrange(1000, 10**7)])
            root = self._inference(chance.choice(["outer", "outer", "inner"]), now + 10, now + length - 10)
            if chance.random() < 0.2:
                root = Span("named", chance.choice(NAMED), now, now + length, children=[root])
            self.roots.append(root)
            now += length + chance.randrange(100)
        self.pieces = self._write()

    def _inference(self, network, start, end):
        span = Span("inference", network, start, end, failed=self._random.random() < 0.1)
        span.children = self._children(network, start, end, 0) if self._random.random() < 0.8 else []
        return span

    def _children(self, network, start, end, depth):
        chance, children = self._random, []
        count = chance.randrange(4 - depth) if end - start > 100 else 0
        edges = sorted(chance.sample(range(start, end), 2 * count))
        for since, until in zip(edges[::2], edges[1::2], strict=True):
            what = chance.choice(["layer"] * 5 + ["named", "named", "device", "guest"])
            if what == "guest" and network == "outer":
                child = self._inference("inner", since, until)
            elif what == "named":
                child = Span("named", chance.choice(NAMED), since, until)
            else:
                device = what == "device"
                child = Span(
                    "execution",
                    LAYERS[network][-1] if device else chance.choice(LAYERS[network][:-1]),
                    since,
                    until,
                    device,
                )
            if child.kind != "inference" and not child.device:
                child.children = self._children(network, since, until, depth + 1)
            child.late = chance.random() < self._lateness
            children.append(child)
        return children

    def _write(self):
        stream, chance, pieces, waiting, subjects = Stream(), self._random, [], [], {}
        for name, layers in LAYERS.items():
            subjects[name] = stream.network(name)
            for layer in layers:
                stream.tag(guid := stream.layer(subjects[name], layer), OPS[layer], "operator")
                subjects[layer] = stream.workload(guid)
        subjects |= {name: stream.typed("workload", name=name) for name in NAMED}

        def send(span, parent):
            tags = {"device_time": "true"} if span.device else {"failed": "KeyError"} if span.failed else {}
            kind = "inference" if span.kind == "inference" else "workload_execution"
            span.guid = stream.span(subjects[span.name], parent, span.start, kind=kind, tags=tags)
            for child in span.children:
                if not child.late:
                    send(child, span.guid)
            stream.mark(span.guid, "end", span.end)
            waiting.extend((child, span.guid) for child in span.children if child.late)
            if chance.random() < 0.08:
                pieces.append(stream.take())
            while waiting and chance.random() < 0.2:
                send(*waiting.pop(chance.randrange(len(waiting))))

        for root in self.roots:
            send(root, None)
        while waiting:
            send(*waiting.pop())
        return [piece for piece in [*pieces, stream.take()] if piece]

    def inferences(self, network, warmup=0, first=None, last=None, since_ns=None, until_ns=None):
        spans = (span for root in self.roots for span in root.everything())
        own = sorted((s for s in spans if (s.kind, s.name) == ("inference", network)), key=lambda s: (s.start, s.guid))
        origin = self.roots[0].start
        return [
            span
            for span in own[max(warmup, (first or 1) - 1) : last]
            if span.end > origin + (since_ns or 0) and span.start < origin + (until_ns or math.inf)
        ]

    def figures(self, network, **conditions):
        """As `figures_in` gives them."""
        inferences = self.inferences(network, **conditions)
        layered = [each for each in inferences if any(span.kind == "execution" for span in each.inside())]
        shown, inside = layered or inferences, [span for each in inferences for span in each.inside()]
        other = Counter(unattributed_ns=sum(each.self_time for each in shown))
        for span in (span for each in shown for span in each.inside()):
            other["named_spans_ns"] += span.self_time * (span.kind == "named")
            other["inner_networks_ns"] += span.duration * (span.kind == "inference")
        return {
            "inferences": times(inferences),
            "with_layers": len(layered),
            "layers": {name: times([span for span in inside if span.name == name]) for name in LAYERS[network]},
            "other": {name: other[name] for name in _OTHER},
        }


_OTHER = ("unattributed_ns", "named_spans_ns", "inner_networks_ns")
TIMES = ("count", "total_ns", "self_ns", "min_ns", "p50_ns", "p95_ns", "p99_ns", "max_ns", "failed")


def times(spans):
    return times_of([(span.duration, span.self_time, span.failed) for span in spans])


def times_of(rows):
    """Each row is a span's duration, its self time, and whether it failed."""
    ranked = sorted(duration for duration, _, _ in rows) or [0]
    percentiles = (ranked[math.ceil(len(ranked) * percent / 100) - 1] for percent in (50, 95, 99))
    total, own, failed = (sum(row[column] for row in rows) for column in range(3))
    return dict(zip(TIMES, (len(rows), total, own, ranked[0], *percentiles, ranked[-1], failed), strict=True))


def figures_in(report, name):
    [network] = [each for each in report["networks"] if each["name"] == name]
    return {
        "inferences": {key: network["inferences"][key] for key in TIMES},
        "with_layers": network["inferences"]["with_layers"],
        "layers": {layer["name"]: {key: layer[key] for key in TIMES} for layer in network["layers"]},
        "other": {key: network["other"][key] for key in _OTHER},
    }
