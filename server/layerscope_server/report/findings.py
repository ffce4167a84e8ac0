"""What deserves a look in a network: fallbacks, copying and a slow first run."""

import re
from collections.abc import Iterator

from layerscope_server.report.model import Finding, Layer, Network, ranking
from layerscope_server.text import duration, plural

# From the slowest kind of backend to the fastest. One that matches none is compared with no other.
_TIERS = (
    re.compile(r"CpuRef|TosaRef"),
    re.compile(r"CpuAcc|(CPU|Xnnpack|Dnnl|ACL)ExecutionProvider|(?i:cpu)"),
    re.compile(r"\w+ExecutionProvider|Ethos\w*|(?i:\w*[gntx]pu\w*|cuda|mps|xla|hpu|dsp)"),
)
_COPYING = re.compile(r"(Copy|Import|Sync)MemGeneric|Mem[Cc](o?py)\w*|Reorder(In|Out)put|Transpose|Permute\w*")
_BOUNDARY = re.compile(r"(?i:input|output)")

_LEAST_COPYING = 0.05
_SLOW_FIRST_RATIO, _SLOW_FIRST_NS = 2, 100_000  # less than either is noise
_NAMED = 3


def findings(network: Network, *, warmup: int) -> list[Finding]:
    ran = [layer for layer in network.layers if layer.count]
    return [*_fallback(network, ran), *_copying(network, ran), *(() if warmup else _slow_first(network, ran))]


def _fallback(network: Network, ran: list[Layer]) -> Iterator[Finding]:
    containers = {layer.parent for layer in ran if not layer.device_time}
    tiers = [
        (layer, tier)
        for layer in ran
        if layer.id not in containers and not _copies(layer) and not _BOUNDARY.fullmatch(layer.op or layer.name)
        if (tier := _tier(layer)) is not None and not layer.kernel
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
        if any(layer.device_ns > layer.total_ns for layer in ran):
            finding.text += " A copy from a device includes the wait for the layers before it: see their device times."
        yield finding


def _slow_first(network: Network, ran: list[Layer]) -> Iterator[Finding]:
    inferences = network.inferences
    first, usual = inferences.first_ns, inferences.rest.p50_ns
    if not usual or first < _SLOW_FIRST_RATIO * usual or first - usual < _SLOW_FIRST_NS:
        return
    text = f"The first inference took {duration(first)}, {first / usual:,.1f} times the median of the rest."
    later = max(inferences.with_layers - 1, 1)
    excess = {layer.id: layer.first_ns - (layer.total_ns - layer.first_ns) // later for layer in ran}
    own = excess.copy()
    for layer in ran:
        if layer.parent in own and not layer.device_time:
            own[layer.parent] -= excess[layer.id]
    worst = max((layer for layer in ran if not layer.kernel), key=lambda x: own[x.id], default=None)
    blamed = [worst] if worst and 4 * own[worst.id] >= first - usual else []
    for layer in blamed:
        text += f" {network.titles()[layer.id]} took {duration(own[layer.id])} more than it did later."
    text += " --warmup 1 leaves it out."
    yield Finding(kind="slow_first", text=text, time_ns=first - usual, layers=[layer.id for layer in blamed])


def _about_layers(kind: str, network: Network, layers: list[Layer], opening: str) -> Finding:
    layers = sorted(layers, key=lambda layer: -layer.self_ns)
    time, titles = sum(layer.self_ns for layer in layers), network.titles()
    names = ", ".join(titles[layer.id] for layer in layers[:_NAMED])
    more = f" and {len(layers) - _NAMED:,} more" if len(layers) > _NAMED else ""
    text = f"{opening} {duration(time)}, {_share(network, layers):.1%} of the time: {names}{more}."
    return Finding(kind=kind, text=text, time_ns=time, layers=[layer.id for layer in layers])


def _share(network: Network, layers: list[Layer]) -> float:
    wanted = {layer.id for layer in layers}
    return sum(row.fraction or 0 for row in ranking(network) if row.layer and row.layer.id in wanted)


def _copies(layer: Layer) -> bool:
    return bool(_COPYING.fullmatch(layer.op or layer.name))


def _tier(layer: Layer) -> int | None:
    return next((tier for tier, backends in enumerate(_TIERS) if backends.fullmatch(layer.backend or "")), None)


def _backends(layers: list[Layer]) -> str:
    return " and ".join(sorted({layer.backend or "" for layer in layers}))
