"""What deserves a look in a network: fallbacks, copying and a slow first run."""

import re
from collections.abc import Iterator, Mapping

from layerscope_server.query.tally import NONE, Use
from layerscope_server.report.model import Finding, Layer, Network, holders, shared_ns
from layerscope_server.text import duration, plural

# From the slowest kind of backend to the fastest. One that matches none is compared with no other.
_TIERS = (
    re.compile(r"CpuRef|TosaRef"),
    re.compile(r"CpuAcc|(CPU|Xnnpack|Dnnl|ACL)ExecutionProvider|(?i:cpu)"),
    re.compile(r"\w+ExecutionProvider|Ethos\w*|(?i:\w*[gntx]pu\w*|cuda|mps|xla|hpu|dsp)"),
)
_COPYING = re.compile(
    r"(Copy|Import|Sync)MemGeneric|Mem[Cc](o?py)\w*|Reorder(In|Out)put|Reorder|Reformat|Transpose|Permute\w*"
)
_BOUNDARY = re.compile(r"(?i:input|output)")

SLOW_FIRST = "slow_first"
_LEAST_COPYING = 0.05
_SLOW_FIRST_RATIO, _SLOW_FIRST_NS = 2, 100_000  # less than either is noise
_NAMED = 3


FirstSelfTimes = Mapping[tuple[int, int, int], int]
"""In the first inference, by the first three fields of a `FirstPart`."""


def findings(network: Network, first: FirstSelfTimes | None) -> list[Finding]:
    """Without `first`, the first inference is not judged."""
    ran = [layer for layer in network.layers if layer.count]
    slow_first = () if first is None else _slow_first(network, ran, first)
    return [*_fallback(network, ran), *_copying(network, ran), *slow_first]


def _fallback(network: Network, ran: list[Layer]) -> Iterator[Finding]:
    tier_of = {backend: _tier(backend) for backend in {layer.backend for layer in ran}}
    if len(set(tier_of.values()) - {None}) < 2:
        return
    around = holders(network)
    containers = {around[layer.id] for layer in ran if not layer.device_time}
    tiers = [
        (layer, tier)
        for layer in ran
        if layer.id not in containers and not _copies(layer) and not _BOUNDARY.fullmatch(layer.op or layer.name)
        if (tier := tier_of[layer.backend]) is not None and not layer.kernel
    ]
    best = max((tier for _, tier in tiers), default=0)
    if slower := [layer for layer, tier in tiers if tier < best]:
        faster = _backends([layer for layer, tier in tiers if tier == best])
        text = f"{plural(len(slower), 'layer')} ran on {_backends(slower)} while others ran on {faster}"
        yield _about_layers("fallback", network, slower, text + ", and took")


def _copying(network: Network, ran: list[Layer]) -> Iterator[Finding]:
    copies = {layer.id for layer in ran if _copies(layer) and not layer.kernel}
    layers = [layer for layer in ran if layer.id in copies or (layer.parent in copies and not layer.device_time)]
    if layers and _share(network, layers) >= _LEAST_COPYING:
        finding = _about_layers("copying", network, layers, "Copying and reordering took")
        if any(layer.device_ns > layer.total_ns for layer in ran) and not network.averages:
            finding.text += " A copy from a device includes the wait for the layers before it: see their device times."
        yield finding


def _slow_first(network: Network, ran: list[Layer], first_self_ns: FirstSelfTimes) -> Iterator[Finding]:
    first, usual = network.inferences.first_ns, network.inferences.rest.p50_ns
    if not usual or first < _SLOW_FIRST_RATIO * usual or first - usual < _SLOW_FIRST_NS:
        return
    text = f"The first inference took {duration(first)}, {first / usual:,.1f} times the median of the rest."
    later, titles = max((network.inferences.with_layers or network.inferences.count) - 1, 1), network.titles()

    def excess(in_first: int, in_all: int) -> int:
        return in_first - (in_all - in_first) // later

    suspects = [
        (excess(first_self_ns.get((Use.LAYER, x.id, x.device_time), 0), x.self_ns), titles[x.id], [x.id])
        for x in ran
        if not x.kernel and not network.averages
    ]
    for inner in network.inner_networks:
        in_first = first_self_ns.get((Use.OTHER_NETWORK, NONE if inner.id is None else inner.id, 0), 0)
        suspects.append((excess(in_first, inner.time_ns), f"The network {inner.name}, inside it,", []))
    most, title, layers = max(suspects, key=lambda suspect: suspect[0], default=(0, "", []))
    # Runs on several threads at once can add up to more than the inference, and then explain nothing of it.
    blamed = 4 * most >= first - usual and most <= first
    text += f" {title} took {duration(most)} more than it did later." if blamed else ""
    text += " --warmup 1 leaves it out."
    yield Finding(kind=SLOW_FIRST, text=text, time_ns=first - usual, layers=layers if blamed else [])


def _about_layers(kind: str, network: Network, layers: list[Layer], opening: str) -> Finding:
    layers = sorted(layers, key=lambda layer: -layer.self_ns)
    time, titles = sum(layer.self_ns for layer in layers), network.titles()
    names = ", ".join(titles[layer.id] for layer in layers[:_NAMED])
    more = f" and {len(layers) - _NAMED:,} more" if len(layers) > _NAMED else ""
    text = f"{opening} {duration(time)}, {_share(network, layers):.1%} of the time: {names}{more}."
    return Finding(kind=kind, text=text, time_ns=time, layers=[layer.id for layer in layers])


def _share(network: Network, layers: list[Layer]) -> float:
    return sum(layer.self_ns for layer in layers if not layer.kernel) / shared_ns(network)


def _copies(layer: Layer) -> bool:
    return bool(_COPYING.fullmatch(layer.op or layer.name))


def _tier(backend: str | None) -> int | None:
    return next((tier for tier, backends in enumerate(_TIERS) if backends.fullmatch(backend or "")), None)


def _backends(layers: list[Layer]) -> str:
    return " and ".join(sorted({layer.backend or "" for layer in layers}))
