"""What a recording ran on, and how fast that machine can go."""

import dataclasses
import math
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from layerscope import machine
from layerscope_protocol.costs.cost import decode_facts
from layerscope_protocol.environment import MACHINE_KEYS, Calibration, Environment, Rates
from layerscope_server.query.definitions import DeclaredNetwork, Definitions
from layerscope_server.query.measurements import MeasuredNetwork, Member
from layerscope_server.store.manifest import Manifest
from layerscope_server.text import plural


@dataclass(frozen=True, slots=True)
class Peaks:
    """The most that a machine can do in a second."""

    flops_per_second: dict[str, float]
    """By data type, such as `float32`, `bfloat16` or `int8`."""
    bytes_per_second: float
    threads: int | None
    source: str
    """A short phrase for people, such as "calibrated with 2 threads"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """An `Environment` as answers show it, without what is only of use for finding its peaks."""

    runtime: str | None = None
    runtime_version: str | None = None
    threads: int | None = None
    interop_threads: int | None = None
    cpu: str | None = None
    cpu_id: str | None = None
    cores: float | None = None
    device: str | None = None

    @classmethod
    def of(cls, environment: Environment) -> "Setting":
        return cls(**{each.name: getattr(environment, each.name) for each in dataclasses.fields(cls)})


def machine_facts(manifest: Manifest, definitions: Definitions) -> dict[str, Any]:
    """Those that hold for all of a recording's networks."""
    told = decode_facts(text for each in definitions.networks for text in each.facts or () if '"cpu_id"' in text)
    known = manifest.machine if isinstance(manifest.machine, dict) else {}
    name, _, version = manifest.software.partition(" ")
    known = known | {"runtime": "Arm NN", "runtime_version": version} if name == "Armnn" else known
    return {"host": manifest.host} | known | {key: told[key] for key in MACHINE_KEYS if key in told}


def environments(manifest: Manifest, definitions: Definitions) -> dict[int, Environment]:
    """By the recording's own ids of networks."""
    shared = machine_facts(manifest, definitions)
    return {each.id: _environment(shared, each) for each in definitions.networks}


def _environment(shared: dict[str, Any], network: DeclaredNetwork) -> Environment:
    """If its threads changed as it ran, it has the most that it had."""
    told = [decode_facts([text]) for text in network.facts or ()]
    threads = max((each["threads"] for each in told if type(each.get("threads")) is int), default=None)
    return Environment.of(shared | {key: value for each in told for key, value in each.items()} | {"threads": threads})


def environments_of(network: MeasuredNetwork) -> list[Environment]:
    """One for each recording and load of it that has selected inferences, or for all if none has."""
    ran, idle = list[Environment](), list[Environment]()
    for member in network.members:
        for own, environment in _by_common_id(member).get(network.common.id, ()):
            (ran if member.inferences.get(own) else idle).append(environment)
    return ran or idle


def settings_of(network: MeasuredNetwork) -> list[Setting]:
    """Those that differ, and tell anything."""
    return [each for each in dict.fromkeys(map(Setting.of, environments_of(network))) if each != Setting()]


def _by_common_id(member: Member) -> dict[int, list[tuple[int, Environment]]]:
    """It is kept with the snapshot for the latest answer, which asks once for each network."""
    snapshot = member.extent.snapshot
    found: dict[int, list[tuple[int, Environment]]]
    ids, found = snapshot.memo.get("environments", (None, {}))
    if ids is not member.ids:
        found = {}
        for own, environment in environments(snapshot.manifest, member.definitions).items():
            found.setdefault(member.ids.networks[own].id, []).append((own, environment))
        snapshot.memo["environments"] = member.ids, found
    return found


def peaks_of(network: MeasuredNetwork, *, device: bool = False) -> Peaks | None:
    """For the threads that it ran with. None if unknown, or if its recordings differ in machine or in threads."""
    found = environments_of(network)
    if len({(each.cpu_id or each.host, each.device if device else _busy_threads(each)) for each in found}) != 1:
        return None
    calibration = next(filter(None, (each.calibration for each in reversed(found))), None)
    peaks = _peaks(calibration, found[0], device)
    if (not peaks or "scaled" in peaks.source) and any(map(_is_here, found)):
        return _peaks(machine.saved_calibration(), found[0], device) or peaks
    return peaks


def _is_here(environment: Environment) -> bool:
    return environment.host == socket.gethostname() and environment.cpu_id in (None, machine.processor()[1])


def _busy_threads(environment: Environment) -> int | None:
    """Threads beyond the cores add nothing. A runtime that does not tell may have used every core."""
    return min(filter(None, (environment.threads, math.ceil(environment.cores or 0))), default=None)


def _peaks(calibration: Calibration | None, environment: Environment, device: bool) -> Peaks | None:
    if calibration and device:
        name = environment.device or _only(calibration.devices)
        rates = calibration.devices.get(name or "")
        return Peaks(*rates, None, f"calibrated on {name}") if rates else None
    if not calibration or not calibration.by_threads:
        return None
    measured = calibration.by_threads
    threads = _busy_threads(environment) or max(measured)
    if threads in measured:
        return Peaks(*measured[threads], threads, f"calibrated with {plural(threads, 'thread')}")
    basis, rates = _scaled(measured, threads)
    return Peaks(*rates, threads, f"scaled to {plural(threads, 'thread')} from a calibration with {basis:,}")


def _only(names: Iterable[str]) -> str | None:
    return found[0] if len(found := list(names)) == 1 else None


def _scaled(measured: dict[int, Rates], threads: int) -> tuple[int, Rates]:
    """A ceiling: no more for each thread than fewer threads did, and no more in all than more threads did."""
    below = max((count for count in measured if count < threads), default=None)
    above = min((count for count in measured if count > threads), default=None)
    basis = below or above
    assert basis
    flops = {dtype: rate * threads / basis for dtype, rate in measured[basis].flops_per_second.items()}
    if not below:  # a few threads can take most of the memory's bandwidth
        return basis, Rates(flops, measured[basis].bytes_per_second)
    bandwidth = measured[below].bytes_per_second * threads / below
    if above:
        most = measured[above]
        flops = {dtype: min(rate, most.flops_per_second.get(dtype, rate)) for dtype, rate in flops.items()}
        bandwidth = min(bandwidth, most.bytes_per_second)
    return basis, Rates(flops, bandwidth)
