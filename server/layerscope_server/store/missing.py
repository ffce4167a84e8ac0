"""What a recording has lost of the files that nothing can rebuild."""

from layerscope_server.errors import InputError
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Recording
from layerscope_server.store.repair import stream_size


def lost_files(recording: Recording) -> str | None:
    """From their names alone. None also if it was removed just now."""
    if not recording.capture.is_dir():
        return f"{recording.capture} is missing" if recording.manifest_path.exists() else None
    # In this order, so that indexing and pruning meanwhile make no difference.
    parts, segments, start = recording.parts(), recording.segments(), recording.start
    lost = {part.start for part in parts if part.start >= start}.difference(segments)
    if not lost and segments and segments[0] > start:
        pruned = recording.base_path(segments[0])
        return f"recording {recording.id} lacks the segment at byte {start} or, if that was pruned, {pruned}"
    return f"recording {recording.id} lacks the segment at byte {min(lost)}" if lost else None


def losses(recording: Recording, manifest: Manifest) -> str | None:
    """As `lost_files`, or else that its end has gone."""
    try:
        if (lost := lost_files(recording)) or manifest.stream_bytes is None:
            return lost
        short = manifest.shortfall(stream_size(recording))
    except InputError as error:
        return str(error)
    except FileNotFoundError:  # removed or resumed just now
        return None
    return short and f"recording {recording.id} is short: {short}"
