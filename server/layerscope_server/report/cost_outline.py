"""What `report --efficiency` and `report --memory` say to a person."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from layerscope_protocol.attributes import Key
from layerscope_protocol.labels import WITH_OPERATORS
from layerscope_server.query.conditions import Piece
from layerscope_server.render.sections import BAR, Cell, Section
from layerscope_server.render.showing import Showing
from layerscope_server.report.averages import with_costs_of_one_inference
from layerscope_server.report.cost_advice import of_limit, verdict
from layerscope_server.report.cost_model import Efficiency, Holding, Memory, Rate
from layerscope_server.report.costs import known_sum
from layerscope_server.report.efficiency import launches_only, peak_rate
from layerscope_server.report.memory import size_of
from layerscope_server.report.model import Breakdown, Network, Report
from layerscope_server.text import amount, duration, plural, size

_Row = TypeVar("_Row")
_ROWS = 12  # of a table that shares no screen
_COLD, _NOTABLE = 3, 0.2  # times the median of the rest, and of the time
_NO_PEAKS = (
    "The limit is unknown. Run `layerscope calibrate` where the model runs, or give --peak-flops and --peak-bandwidth."
)


def parts_of(network: Network, key: str | None) -> list[tuple[str, Breakdown]]:
    """Each with its title. A prefill and a decode step have little in common, so phases are always apart."""
    splits, whole = network.splits, with_costs_of_one_inference(network)
    if not splits and network.generation:
        key, splits = Key.PHASE, network.generation.phases
    return [(str(Piece(key or "", each.value, ())), each) for each in splits] or [("", whole)]


def efficiency_sections(network: Network, report: Report, showing: Showing) -> Iterator[Section]:
    told: list[str] = []
    for title, part in parts_of(network, report.split):
        section = Section(f"{', '.join(filter(None, (network.name, title)))}: efficiency")
        if part.efficiency:
            work, limit, advice = describe_efficiency(part, part.efficiency)
            cold = [] if told or report.split or report.recording.warmup else _cold_start(network, part)
            section.lines, told = [*work, *limit * (limit != told), *advice, *cold], limit
            _add_rates(section, part.efficiency, report.by, showing)
        else:
            section.lines = [why_unknown(part)]
        yield section


def _cold_start(network: Network, part: Breakdown) -> list[str]:
    """A decoder has no finding for that, as its first step may only have had more to do."""
    first_ns, usual_ns = part.inferences.first_ns, part.inferences.rest.p50_ns
    if network.generation and first_ns > max(_COLD * usual_ns, _NOTABLE * part.inferences.total_ns) and usual_ns > 0:
        return [f"The first took {duration(first_ns)}, and the median {duration(usual_ns)}: try --warmup 1."]
    return []


def describe_efficiency(part: Breakdown, efficiency: Efficiency) -> tuple[list[str], list[str], list[str]]:
    """What was done, what the machine could do, and what follows."""
    advice = " ".join(verdict(part, efficiency))
    return [*_work(part, efficiency)], [*_limit(efficiency)], [advice] if advice else []


def _work(part: Breakdown, efficiency: Efficiency) -> Iterator[str]:
    total, count = efficiency.total, max(part.inferences.with_layers, 1)
    rates = f"{amount(total.flops_per_second, 'FLOP/s')}"
    rates += "" if total.bytes is None else f" and {amount(total.bytes_per_second, 'B/s')}"
    if efficiency.device_time:
        yield f"{amount(total.flops, 'FLOP')} in {duration(total.time_ns)} of the device's time, at {rates}"
    else:
        moved = "" if total.bytes is None else f" and {size(total.bytes // count)}"
        yield f"{amount(total.flops / count, 'FLOP')}{moved} an inference, at {rates}"
    estimates = "; ~ marks an estimate" * total.estimated
    yield f"costs are known for {efficiency.coverage:.1%} of the time{estimates}"


def _limit(efficiency: Efficiency) -> Iterator[str]:
    if not (peaks := efficiency.peaks):
        yield _NO_PEAKS
        return
    dtype = efficiency.total.dtype
    kind = f" in {dtype}" if dtype in peaks.flops_per_second else ""
    rates = f"{amount(peak_rate(peaks, dtype), 'FLOP/s')}{kind} and {amount(peaks.bytes_per_second, 'B/s')}"
    yield f"limit: {rates}, {peaks.source}"


def why_unknown(part: Breakdown) -> str:
    if not any(layer.count for layer in part.layers):
        return "No layer was timed."
    if any(layer.flops is not None for layer in part.layers) and launches_only(x.backend or "" for x in part.layers):
        return "Only the launching of the device's work was timed. Report on a trace from torch.profiler, with shapes."
    if isinstance(part, Network) and part.name.endswith(WITH_OPERATORS):
        return f"Costs are counted on the modules of {part.name.removesuffix(WITH_OPERATORS)}."
    if any((layer.op or "").startswith("aten::") for layer in part.layers):
        return "Nothing says what its layers cost. Give torch.profiler record_shapes=True."
    if part.averages and not any(layer.shapes for layer in part.layers):
        return "Nothing says what its layers cost. For TensorRT or OpenVINO, also give the file of the layers or graph."
    return "Nothing says what its layers cost. See docs/efficiency.md for the sources that do."


def _add_rates(section: Section, efficiency: Efficiency, by: str, showing: Showing) -> None:
    def row(rate: Rate) -> list[Cell]:
        mark = "~" * rate.estimated
        flops = mark + amount(rate.flops_per_second) if rate.flops else ""
        moved = mark + amount(rate.bytes_per_second) if rate.bytes else ""
        limit = ["", ""] if rate.saving_ns is None else [f"{of_limit(rate):.0%}", duration(rate.saving_ns)]
        return [rate.name, rate.op or "", rate.bound or "", duration(rate.time_ns), flops, moved, *limit]

    def rest(rates: Sequence[Rate]) -> list[Cell]:
        saving = known_sum(rate.saving_ns for rate in rates)
        return ["", "", duration(sum(x.time_ns for x in rates)), "", "", "", "" if saving is None else duration(saving)]

    by_layer = by == "layer" and showing.is_ranking
    section.labels = ["Layer" if by_layer else "Block" if by == "layer" else by.capitalize(), "Op", "Bound"]
    section.figures, section.needs = ["Time", "FLOP/s", "B/s", "Of limit", "Saving"], {"Op": 0}
    section.rows_for = _first_rows(efficiency.layers if by_layer else efficiency.blocks, row, rest, showing)


def describe_memory(network: Network) -> list[str]:
    lines = [*_tensors(network, network.memory)] if network.memory else ["Nothing says what its layers hold."]
    if process := network.process_memory:
        usual = f", and {size(process.p50_peak_bytes)} in the median inference" * (process.inferences > 1)
        lines.append(f"process: at most {size(process.peak_bytes)} resident{usual}")
    return lines


def memory_section(network: Network, by: str, showing: Showing) -> Section:
    section, memory = Section(f"{network.name}: memory", describe_memory(network)), network.memory
    if not memory:
        return section

    def figures(own: Sequence[Holding]) -> list[Cell]:
        parameters = known_sum(each.parameters for each in own)
        sizes = known_sum(each.weight_bytes for each in own), known_sum(each.activation_bytes for each in own)
        share = sum(map(size_of, own)) / max(size_of(memory.total), 1)
        return [share, amount(parameters) if parameters else "", *(size(each) if each else "" for each in sizes)]

    by_layer = by == "layer" and showing.is_ranking
    section.labels = ["Layer" if by_layer else "Block" if by == "layer" else by.capitalize(), "Op"]
    section.figures, section.needs = ["Share", "Parameters", "Weights", "Activations"], {BAR: 0, "Op": 1}
    section.rows_for = _first_rows(
        memory.layers if by_layer else memory.blocks,
        lambda each: [each.name, each.op or "", *figures([each])],
        lambda own: ["", *figures(own)],
        showing,
    )
    return section


def _tensors(network: Network, memory: Memory) -> Iterator[str]:
    total = memory.total
    weights = [size(total.weight_bytes)] if total.weight_bytes else []
    if weights := weights + ([plural(total.parameters, "parameter")] if total.parameters else []):
        yield f"weights: {', '.join(weights)}"
    if total.activation_bytes:
        yield f"activations: {size(total.activation_bytes)} made in a mean inference"
    if memory.peak_bytes:
        peak = "an estimated " * memory.peak_estimated + size(memory.peak_bytes)
        yield f"peak: {peak} of activations held at once, in {memory.peak_name}"
    if memory.cache_bytes:
        growth = memory.cache_bytes_per_token
        grows = f", growing by {size(growth)} a token for each sequence" if growth else ""
        yield f"cache: up to {size(memory.cache_bytes)}{grows}"


def _first_rows(
    ranked: Sequence[_Row],
    row: Callable[[_Row], list[Cell]],
    rest: Callable[[Sequence[_Row]], list[Cell]],
    showing: Showing,
) -> Callable[[int | None], list[list[Cell]]]:
    def rows_for(room: int | None) -> list[list[Cell]]:
        most = (room or _ROWS) if showing.fits_a_screen else showing.top + 1 if showing.top else len(ranked)
        if len(ranked) <= most:
            return list(map(row, ranked))
        others = ranked[most - 1 :]
        return [*map(row, ranked[: most - 1]), [f"({len(others):,} more)", *rest(others)]]

    return rows_for
