"""The views of `layerscope sql` as DuckDB relations, for notebooks. `docs/sql.md` describes them."""

import atexit
import contextlib
import os
import warnings
from pathlib import Path
from typing import Self

import duckdb
import platformdirs

from layerscope_server.errors import InputError
from layerscope_server.query.public_views import open_public_views
from layerscope_server.sources.finding import Source, find_sources
from layerscope_server.sources.opening import open_sources, open_store
from layerscope_server.sources.retrying import with_another_try
from layerscope_server.store.folder import Store

__all__ = ["InputError", "Views"]


class Views:
    """Recordings as they stand now: those that `sources` name, as on the command line, or else the whole store.

    Its relations work until `close`, the end of a `with` block, or the end of the process.
    """

    def __init__(self, *sources: str | os.PathLike[str], store: str | os.PathLike[str] | None = None) -> None:
        folder = store or os.environ.get("LAYERSCOPE_STORE") or platformdirs.user_data_path("layerscope")
        recordings = Store(Path(folder).expanduser().absolute())
        found: list[Source] = []
        for source in sources:
            found += find_sources(recordings, source) if isinstance(source, str) else [Path(source)]
        with_another_try(lambda: self._open(recordings, found))
        atexit.register(self.close)  # which also keeps the temporary files for a relation that outlives this object

    def _open(self, recordings: Store, found: list[Source]) -> None:
        with contextlib.ExitStack() as stack:
            snapshots = stack.enter_context(open_sources(list(dict.fromkeys(found))))
            snapshots = snapshots or stack.enter_context(open_store(recordings, warnings.warn))
            self.connection: duckdb.DuckDBPyConnection = stack.enter_context(open_public_views(snapshots))
            self.recordings = self.connection.view("recordings")
            self.networks = self.connection.view("networks")
            self.layers = self.connection.view("layers")
            self.inferences = self.connection.view("inferences")
            self.spans = self.connection.view("spans")
            self.averages = self.connection.view("averages")
            self.counters = self.connection.view("counters")
            self._stack = stack.pop_all()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
