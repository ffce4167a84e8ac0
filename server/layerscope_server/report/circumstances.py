"""What a report says of how its networks were run: in how much memory, and in which wasteful ways."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from layerscope_protocol.attributes import Key
from layerscope_protocol.costs.cost import decode_facts
from layerscope_protocol.environment import Environment
from layerscope_server.query.durations import Array
from layerscope_server.query.machine import environments
from layerscope_server.query.marked import Selected, can_read, selected_inferences
from layerscope_server.query.measurements import Measurements, Member
from layerscope_server.query.selection import Selection
from layerscope_server.report import process_memory
from layerscope_server.report.model import Finding, Network, Report
from layerscope_server.text import duration, plural

_UNREAD = "Some inferences were marked {}, and are too many to read unasked. --percentiles exact gives the findings."


def add_circumstances(report: Report, selection: Selection, measured: Measurements, wanted: set[int]) -> None:
    """To the networks with these ids."""
    networks = {network.id: network for network in report.networks if network.id in wanted}
    marks = {id(member): _marks(member) for member in measured.members}
    keys = [key for key in _ADVICE if any(key in own for each in marks.values() for own in each.values())]
    if not can_read(measured):
        report.notes += [_UNREAD.format(" or ".join(keys))] * bool(keys)
        return
    parts, by_recording = defaultdict[int, list[Selected]](list), defaultdict[int, list[tuple[int, Selected]]](list)
    for id_, part in selected_inferences(selection, measured, keys):
        if id_ in networks:
            parts[id_].append(part)
            by_recording[id(part.member)].append((id_, part))
    for id_, own in parts.items():
        networks[id_].process_memory = process_memory.process_memory(own)
        for key in keys:
            # A network that runs inside another inherits that one's attributes.
            marked = [part for part in own if key in marks[id(part.member)].get(_own_id(part), ())]
            networks[id_].findings += _finding(networks[id_], key, marked)
    for found in by_recording.values():
        _add_growth(networks, found, name_it=len(measured.members) > 1)


def _marks(member: Member) -> dict[int, set[str]]:
    """By its own ids of networks, the attributes that the client has marked some of their inferences with."""
    return {each.id: _ADVICE.keys() & decode_facts(each.facts or ()).keys() for each in member.definitions.networks}


def _own_id(part: Selected) -> int:
    return int(part.work.networks[part.places[0]])


def _add_growth(networks: dict[int, Network], found: list[tuple[int, Selected]], *, name_it: bool) -> None:
    """The memory is the process's, so it is told once: under the busiest network that shows it."""
    since_ns = process_memory.profiled_until(found[0][1])
    for id_, part in sorted(found, key=lambda pair: -int(pair[1].work.durations[pair[1].places].sum())):
        if finding := process_memory.growth(part, since_ns):
            finding.text = f"{part.member.extent.snapshot.id}: " * name_it + finding.text
            if all(each.kind != finding.kind for each in networks[id_].findings):
                networks[id_].findings.append(finding)
            return


def _finding(network: Network, key: str, parts: Sequence[Selected]) -> Iterator[Finding]:
    values = [_values(part, key) for part in parts]
    if not (count := sum(int((each > 0).sum()) for each in values)):
        return
    total = network.inferences.count
    which = f"{count:,} of {plural(total, 'inference')}" if count < total else "every inference"
    most, part = max(zip(values, parts, strict=True), key=lambda pair: pair[0].max())
    snapshot = part.member.extent.snapshot
    environment = environments(snapshot.manifest, part.member.definitions)[_own_id(part)]
    if key == Key.RECOMPILE:
        time_ns = figure = sum(int(each.sum()) for each in values)
    else:
        times = (x.work.durations[x.places[each > 0]] for x, each in zip(parts, values, strict=True))
        time_ns, figure = sum(int(each.sum()) for each in times), int(most.max())
    kind, word = _ADVICE[key]
    yield Finding(kind=kind, text=word(which, figure, environment), time_ns=time_ns, layers=[])


def _values(part: Selected, key: str) -> Array:
    numbers = part.work.column(key).map(lambda value: 1.0 if value.text == "true" else value.number)
    return np.nan_to_num(numbers[part.places].astype(float)).clip(0, 1e18)


def _autograd(which: str, _: int, __: Environment) -> str:
    return (
        f"Autograd was on in {which}, which keeps the activations for a backward pass. "
        "If none follows, call the model under torch.inference_mode()."
    )


def _training(which: str, _: int, __: Environment) -> str:
    return (
        f"The model was in training mode in {which}, so dropout, batch statistics or unfused attention change its "
        "results or its time. Call model.eval()."
    )


def _threads(which: str, excess: int, environment: Environment) -> str:
    cores = environment.cores or 1
    fitting = max(math.floor(cores), 1)
    if environment.runtime == "PyTorch":
        remedy = f"Call torch.set_num_threads({fitting})"
    else:
        remedy = f"Set SessionOptions.intra_op_num_threads to {fitting}"
    return (
        f"{plural(math.ceil(cores) + excess, 'thread')} shared {cores:g} core{'s' * (cores != 1)} in {which}, "
        f"and so waited for each other. {remedy}."
    )


def _recompilation(which: str, time_ns: int, _: Environment) -> str:
    return (
        f"torch.compile compiled again in {which} after the warm-up, which took {duration(time_ns)}. "
        "If sizes vary, pass dynamic=True or pad the inputs; TORCH_LOGS=recompiles names the cause."
    )


_ADVICE: dict[str, tuple[str, Callable[[str, int, Environment], str]]] = {
    Key.RECOMPILE: ("recompilation", _recompilation),
    Key.EXCESS_THREADS: ("too_many_threads", _threads),
    Key.TRAINING: ("training_mode", _training),
    Key.AUTOGRAD: ("autograd", _autograd),
}
