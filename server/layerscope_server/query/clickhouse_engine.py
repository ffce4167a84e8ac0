"""ClickHouse as an engine. It reads the archive itself, and only results come back."""

import contextlib
import importlib.util
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from layerscope_server.archive.index import ArchivedIndex
from layerscope_server.archive.location import require_fleet_extra
from layerscope_server.archive.storage import Storage
from layerscope_server.errors import InputError
from layerscope_server.query.engine import Extent
from layerscope_server.timeline.codes import SPAN_COLUMNS
from layerscope_server.timeline.samples import SAMPLE_COLUMNS

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

_SETTINGS = {
    "max_query_size": 1 << 30,  # a query names every file
    "join_use_nulls": 1,  # as in DuckDB, a left join that finds nothing gives NULL
    "use_hive_partitioning": 0,
    "prefer_column_name_to_alias": 1,
    "query_plan_join_swap_table": "false",  # what is small is already on the right
}
_OLDEST = "24.8"
_LATER_SETTINGS = {"query_plan_join_swap_table"}
"""From 24.12. A server that lacks one already does what it asks for, and would refuse its name."""
_OWN_ROLE = "s3_allow_server_credentials_in_user_queries"
_OWN_ROLE_REFUSED = (
    "the server may not read S3 with its own role. Give it keys for this bucket in the <s3> of its configuration, "
    f"or allow the role: set {_OWN_ROLE} in its user's profile, or end the engine's URL with ?{_OWN_ROLE}=1"
)
_COLUMNS = {"spans": SPAN_COLUMNS, "samples": SAMPLE_COLUMNS}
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
    parameters = dict(parse_qsl(address.query))
    if _OWN_ROLE in parameters:  # the library would take it for an option of its own
        options["settings"] = {_OWN_ROLE: parameters.pop(_OWN_ROLE)}
        url = f"{url.partition('?')[0]}?{urlencode(parameters)}"
    for name in "clickhouse_connect", "urllib3":  # their warnings would repeat each error, unedited
        logging.getLogger(name).addHandler(logging.NullHandler())
    with engine.errors():
        engine.client = clickhouse_connect.get_client(dsn=url, **options)
    with contextlib.closing(engine.client):
        if not engine.client.min_version(_OLDEST):
            raise InputError(f"ClickHouse {engine.client.server_version} is too old: this needs {_OLDEST} or later")
        yield engine


class ClickHouse:
    """It creates nothing on the server, which may be read-only: each query opens with all the views, in a WITH."""

    client: "Client"

    def __init__(self, storage: Storage, cluster: str | None, embedded: bool, secrets: list[str]) -> None:
        self._cluster, self._secrets = [cluster] if cluster else [], secrets
        self._views: dict[str, str] = {}
        self._function, self._root, self._credentials = "file", storage.location.path, list[str]()
        if storage.location.bucket:
            from layerscope_server.archive.s3 import Bucket

            assert isinstance(storage, Bucket)
            self._function, self._root = "s3", f"{storage.http_address}/{quote(storage.location.path)}".rstrip("/")
            # A server has credentials of its own. Ours never leave this process.
            self._credentials = storage.credentials() if embedded else []
            self._secrets += self._credentials

    def read(self, name: str, table: str, extents: Sequence[Extent]) -> None:
        """The files are named one by one: a pattern would also find those that have no commit."""
        keys, numbers = [], []
        for r, (snapshot, parts) in enumerate(extents):
            assert isinstance(snapshot.index, ArchivedIndex)
            keys += [snapshot.index.parts[part].table(table) for part in parts]
            numbers += [r] * len(parts)
        path = f"{self._root}/{keys[0] if len(keys) == 1 else '{' + ','.join(keys) + '}'}"
        columns = _COLUMNS[table]
        structure = ", ".join(f"{column} {'UInt8' if code == 'B' else 'Int64'}" for column, code in columns.items())
        arguments = map(_text, [*self._cluster, path, *self._credentials, "Parquet", structure])
        source = f"{self._function}{'Cluster' * bool(self._cluster)}({', '.join(arguments)})"
        # All keys are equally long.
        known = ", ".join(map(_text, keys))
        r_of_file = f"transform(right(_path, {len(keys[0])}), [{known}], CAST('{numbers}', 'Array(Int64)'), -1)"
        self._views[name] = f"SELECT * FROM (SELECT {r_of_file} AS r, {', '.join(columns)} FROM {source}) WHERE r >= 0"

    def define(self, name: str, query: str) -> None:
        self._views[name] = _in_dialect(query)

    reuse = define

    def keep(self, name: str, query: str) -> None:
        names, rows = self._run(query)
        self.give(name, names, rows)

    def give(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[int]]) -> None:
        """In one string, as ClickHouse limits how many elements a query may have."""
        cells = ",".join(f"[{','.join(map(str, row))}]" for row in rows)
        names = ", ".join(f"cells[{at}] AS {column}" for at, column in enumerate(columns, 1))
        self.define(name, f"SELECT {names} FROM (SELECT arrayJoin(CAST('[{cells}]', 'Array(Array(Int64))')) AS cells)")

    def tuples(self, query: str) -> list[tuple[Any, ...]]:
        return self._run(query)[1]

    def _run(self, query: str) -> tuple[Sequence[str], list[tuple[Any, ...]]]:
        views = ", ".join(f"{name} AS ({view})" for name, view in self._views.items())
        opening = f"WITH {views} " * bool(views) + f"SELECT * FROM ({_in_dialect(query)})"
        with self.errors():
            result = self.client.query(opening, settings=self._settings())
            rows = [tuple(row) for row in result.result_rows]
            # An empty result comes without its columns' names.
            names = result.column_names or self._column_names(opening)
        return names, rows

    def _settings(self) -> dict[str, object]:
        lacking = _LATER_SETTINGS - self.client.server_settings.keys()
        return {name: value for name, value in _SETTINGS.items() if name not in lacking}

    def _column_names(self, query: str) -> list[str]:
        return [row[0] for row in self.client.query(f"DESCRIBE ({query})", settings=self._settings()).result_rows]

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        from clickhouse_connect.driver.exceptions import ClickHouseError

        try:
            yield
        except (ClickHouseError, ValueError, TypeError) as error:
            if "ACCESS_DENIED" in str(error) and _OWN_ROLE in str(error):  # from 26.7
                raise InputError(f"ClickHouse: {_OWN_ROLE_REFUSED}") from None
            # An error can quote any stretch of the query, and so half a secret.
            cause = re.split(r"(?i)\W*(?:in scope|while processing query|in query|failed at position)", str(error))[0]
            for secret in filter(None, self._secrets):
                cause = cause.replace(secret, "...").replace(quote(secret, safe=""), "...")
            raise InputError(f"ClickHouse: {' '.join(cause.split())[:_LONGEST_ERROR]}") from None


def _in_dialect(query: str) -> str:
    """A lambda in the WITH would be plainer, but 24.8 does not let the views see it."""
    return re.sub(r"\bwide\(", "toInt128(", query)


def _text(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
