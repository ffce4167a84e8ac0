"""What can be said of a snapshot without reading its spans."""

from layerscope_server.query.caveats import notes
from layerscope_server.report import model
from layerscope_server.report.compute import about_recording, count_loss
from layerscope_server.store.snapshot import Snapshot


def overview(snapshot: Snapshot) -> model.Report:
    """A report with no figures: only the recording, its loss and the notes on it."""
    undescribed = model.Undescribed()
    about, loss = about_recording(snapshot, warmup=0), count_loss(snapshot, undescribed)
    report = model.Report(recording=about, loss=loss, networks=[], undescribed=undescribed, spans=[], counters=[])
    report.notes = notes(snapshot, report)
    return report
