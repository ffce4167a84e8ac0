"""Opens what a test has made as the `Selection` that every question takes."""

import contextlib
import tempfile
from pathlib import Path

from layerscope_server.query.selection import Selection
from layerscope_server.sources.opening import open_sources


@contextlib.contextmanager
def selected(sources, **conditions):
    """`sources` is a recording, a file or bytes, or a list of those."""
    with contextlib.ExitStack() as stack:
        found = []
        for source in sources if isinstance(sources, list) else [sources]:
            if isinstance(source, bytes):
                file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
                file.write(source)
            found.append(Path(file.name) if isinstance(source, bytes) else source)
        yield Selection(stack.enter_context(open_sources(found)), **conditions)
