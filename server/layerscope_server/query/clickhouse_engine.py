"""ClickHouse as an engine. It reads the archive itself, and only results come back."""

import contextlib
import importlib.util
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from layerscope_server.archive.location import require_fleet_extra
from layerscope_server.archive.storage import Storage
from layerscope_server.errors import InputError
from layerscope_server.query.engine import COLUMNS, Rows, Table

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

_SETTINGS = {
    "max_query_size": 1 << 30,  # a query names every file
    "use_hive_partitioning": 0,
    "prefer_column_name_to_alias": 1,
    "query_plan_join_swap_table": "false",  # what is small is already on the right
}
_ANSWER_SECONDS = 3600
_LONGEST_ERROR = 400


@contextlib.contextmanager
def open_clickhouse(storage: Storage, url: str, cluster: str | None) -> Iterator["ClickHouse"]:
    require_fleet_extra("clickhouse_connect")
    import clickhouse_connect

    try:
        address = urlsplit(url)
        embedded = address.scheme == "chdb"
        usable = embedded or (address.scheme in ("http", "https") and address.hostname and address.port != 0)
    except ValueError:
        usable = False
    # A password with a bare `/`, `?` or `#` in it would be taken for something that errors may show.
    if not usable or "@" in address.path + address.query + address.fragment:
        raise InputError(
            "an engine is http[s]://USER:PASSWORD@HOST:PORT, with the password percent-encoded, or chdb://"
        )
    if embedded and not importlib.util.find_spec("chdb"):
        raise InputError("chdb:// needs ClickHouse as a library: `pip install chdb`")
    if re.search(r"[*?{}]", storage.location.path):
        raise InputError(f"ClickHouse would take {storage.location} for a pattern, as it has one of * ? {{ }}")
    password = unquote(address.password) if address.password else os.environ.get("CLICKHOUSE_PASSWORD", "")
    engine = ClickHouse(storage, cluster, embedded, [password, *re.findall(r"=([^&]{8,})", address.query)])
    options: dict[str, Any] = {} if embedded else {"password": password, "send_receive_timeout": _ANSWER_SECONDS}
    for name in "clickhouse_connect", "urllib3":  # their warnings would repeat each error, unedited
        logging.getLogger(name).addHandler(logging.NullHandler())
    with engine.errors():
        engine.client = clickhouse_connect.get_client(dsn=url, **options)
    with contextlib.closing(engine.client):
        yield engine


class ClickHouse:
    client: "Client"

    def __init__(self, storage: Storage, cluster: str | None, embedded: bool, secrets: list[str]) -> None:
        self._cluster, self._secrets = [cluster] if cluster else [], secrets
        self._function, self._root, self._credentials = "file", storage.location.path, list[str]()
        if storage.location.bucket:
            from layerscope_server.archive.s3 import Bucket

            assert isinstance(storage, Bucket)
            self._function, self._root = "s3", f"{storage.http_address}/{quote(storage.location.path)}".rstrip("/")
            # A server has credentials of its own. Ours never leave this process.
            self._credentials = storage.credentials() if embedded else []
            self._secrets += self._credentials

    def rows(self, query: str, keys: Sequence[str], places: Table, tables: Mapping[str, Table]) -> Rows:
        clauses = [
            "x -> toInt128(x) AS wide",
            f"spans AS ({self._spans(keys, places)})",
            *(f"{name} AS ({_inline(table)})" for name, table in tables.items()),
        ]
        with self.errors():
            result = self.client.query(f"WITH {', '.join(clauses)}, {query}", settings=_SETTINGS)
            return [tuple(row) for row in result.result_rows]

    def _spans(self, keys: Sequence[str], places: Table) -> str:
        """The files are named one by one: a pattern would also find those that have no commit."""
        path = f"{self._root}/{keys[0] if len(keys) == 1 else '{' + ','.join(keys) + '}'}"
        structure = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
        arguments = map(_text, [*self._cluster, path, *self._credentials, "Parquet", structure])
        source = f"{self._function}{'Cluster' * bool(self._cluster)}({', '.join(arguments)})"
        # All keys are equally long.
        names = ", ".join(map(_text, keys))
        piece = f"transform(right(_path, {len(keys[0])}), [{names}], range(1, {len(keys) + 1}), 0)"
        own = (f"CAST('{cells}', 'Array(Int64)')[piece] AS {name}" for name, cells in places.by_column().items())
        return f"WITH {piece} AS piece SELECT {', '.join([*own, *COLUMNS])} FROM {source} WHERE piece > 0"

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        from clickhouse_connect.driver.exceptions import ClickHouseError

        try:
            yield
        except (ClickHouseError, ValueError, TypeError) as error:
            # An error can quote any stretch of the query, and so half a secret.
            cause = re.split(r"(?i)\W*(?:in scope|while processing query|in query|failed at position)", str(error))[0]
            for secret in filter(None, self._secrets):
                cause = cause.replace(secret, "...").replace(quote(secret, safe=""), "...")
            raise InputError(f"ClickHouse: {' '.join(cause.split())[:_LONGEST_ERROR]}") from None


def _inline(table: Table) -> str:
    """In one string, as ClickHouse limits how many elements a query may have."""
    names = table.columns.split()
    rows = ",".join(f"[{','.join(map(str, row))}]" for row in table.rows)
    columns = ", ".join(f"cells[{at}] AS {name}" for at, name in enumerate(names, 1))
    return f"SELECT {columns} FROM (SELECT arrayJoin(CAST('[{rows}]', 'Array(Array(Int64))')) AS cells)"


def _text(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
