"""A fleet's report as plain values. Its JSON is these fields, which `docs/fleet.md` describes."""

from dataclasses import dataclass, field

from layerscope_server.query.caveats import Loss
from layerscope_server.report import model

Group = dict[str, str | None]
"""The value of each key of `--group-by`."""


@dataclass(slots=True, kw_only=True)
class Outlier:
    """A device on which a network runs unlike it does on the rest of its cohort."""

    device: str
    inferences: int
    p50_ns: int
    usual_p50_ns: int
    """The median of all the devices' medians."""
    layer: int | None = None
    layer_ns: int = 0
    """How much more self time that layer has in an inference than on the other devices. Negative for less."""
    recording: str = ""
    """The URL of the device's latest."""


@dataclass(slots=True, kw_only=True)
class Network(model.Network):
    """One network in one cohort."""

    structure: str
    group: Group
    recordings: int = 0
    devices: int = 0
    devices_compared: int = 0
    outliers: list[Outlier] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class NamedSpan(model.NamedSpan):
    group: Group


@dataclass(slots=True, kw_only=True)
class Undescribed(model.Undescribed):
    group: Group


@dataclass(slots=True, kw_only=True)
class Recording:
    """One of the recordings that were selected."""

    id: str
    url: str
    started: str
    state: str
    process: str
    software: str
    host: str | None
    tags: dict[str, str]
    pieces: int
    spans: int


@dataclass(slots=True, kw_only=True)
class Report:
    schema: int = 1
    by: str
    percentiles: str
    archive: str
    selection: str
    conditions: list[str]
    group_by: list[str]
    warmup: int
    warmup_unit: str
    devices: int
    loss: Loss
    networks: list[Network]
    undescribed: list[Undescribed]
    spans: list[NamedSpan]
    notes: list[str]
    recordings: list[Recording]
