"""An archive in an S3 bucket. The credentials, region and endpoint are wherever the AWS tools find them."""

import base64
import contextlib
import hashlib
import io
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import urlsplit

import boto3
from botocore import exceptions
from botocore.config import Config

from layerscope_server.archive.location import Location
from layerscope_server.archive.s3_errors import UNANSWERED, cause_of
from layerscope_server.archive.storage import REQUESTS, StorageError, lacks
from layerscope_server.store.files import replacing

# Seconds to connect, and to answer. The library's minute for each would make an outage take minutes to notice.
_QUICK = 5.0, 30.0
# The first also limits each write of 128 kB, and the second has to cover what the socket still holds.
_UPLOADING = 60.0, 120.0
_SMALL_UPLOAD = 1 << 14  # bytes, which a socket takes without waiting
_BODY_TRIES = 3  # the library retries a request, but not a body that breaks off
_BLOCK = 1 << 20
_AMAZON = re.compile(r".*\.(amazonaws\.com(\.cn)?|api\.aws)")


class _Clients(NamedTuple):
    """They share the credentials that the session found when it was made."""

    session: Any
    quick: Any
    uploading: Any


class _BrokenBodyError(StorageError):
    """A download that had begun did not arrive whole."""


class Bucket:
    """Storage in S3, or in anything that speaks its API."""

    remote = True

    def __init__(self, location: Location) -> None:
        self.location, self._prefix = location, f"{location.path}/" if location.path else ""
        self._made: _Clients | None = None
        self._making, self._endpoint = threading.Lock(), ""
        with self._errors():
            self._endpoint = self._clients().quick.meta.endpoint_url
        self._amazon = is_amazon(self._endpoint)

    def __reduce__(self) -> tuple[type["Bucket"], tuple[Location]]:
        """Another process, such as the viewer's, makes a connection of its own."""
        return Bucket, (self.location,)

    @property
    def http_address(self) -> str:
        """Of the bucket, without a signature."""
        return f"{_without_password(self._endpoint).rstrip('/')}/{self.location.bucket}"

    def credentials(self) -> list[str]:
        """The key's id, its secret and any session token, for an engine in this process."""
        with self._errors():
            if not (found := self._clients().session.get_credentials()):
                raise exceptions.NoCredentialsError
            return [value for value in found.get_frozen_credentials()[:3] if value]

    def put(self, key: str, content: BinaryIO) -> None:
        # Over HTTPS the library sends its checksum in a trailer, which many other stores refuse or take for content.
        checksum = {"ChecksumAlgorithm": "CRC32"} if self._amazon else {"ContentMD5": _md5(content)}
        start = content.tell()
        small = content.seek(0, io.SEEK_END) - start <= _SMALL_UPLOAD
        content.seek(start)
        # One PUT takes 5 GB, and a segment is 64 MiB. A multipart upload that was killed would be kept, and billed.
        with self._errors():
            client = self._clients().quick if small else self._clients().uploading
            client.put_object(Bucket=self.location.bucket, Key=self._prefix + key, Body=content, **checksum)

    def get(self, key: str) -> bytes:
        content = io.BytesIO()
        self._download(key, content)
        return content.getvalue()

    def local_file(self, key: str, downloads: Path) -> Path:
        target = downloads / key
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target, durably=False) as draft, draft.open("wb") as file:
                self._download(key, file)
        return target

    def keys(self, prefix: str) -> list[str]:
        found = (entry["Key"] for page in self._pages(prefix) for entry in page.get("Contents", ()))
        return [key.removeprefix(self._prefix) for key in found]

    def folders(self, prefix: str) -> list[str]:
        pages = self._pages(prefix, Delimiter="/")
        return [entry["Prefix"].split("/")[-2] for page in pages for entry in page.get("CommonPrefixes", ())]

    def _pages(self, prefix: str, **options: str) -> Iterator[dict[str, Any]]:
        """S3 gives 1,000 keys at most in each."""
        with self._errors():
            paginator = self._clients().quick.get_paginator("list_objects_v2")
            yield from paginator.paginate(Bucket=self.location.bucket, Prefix=self._prefix + prefix, **options)

    def _download(self, key: str, file: BinaryIO) -> None:
        for tries_left in reversed(range(_BODY_TRIES)):
            file.truncate(file.seek(0))
            try:
                return file.writelines(self._blocks(key))
            except _BrokenBodyError:
                if not tries_left:
                    raise

    def _blocks(self, key: str) -> Iterator[bytes]:
        """The caller writes them, so that a full disk is not blamed on the bucket."""
        checksum = {"ChecksumMode": "ENABLED"} if self._amazon else {}
        with self._errors(key):
            answer = self._clients().quick.get_object(Bucket=self.location.bucket, Key=self._prefix + key, **checksum)
        with self._errors(kind=_BrokenBodyError), contextlib.closing(answer["Body"]) as body:
            while block := body.read(_BLOCK):
                yield block

    def _clients(self) -> _Clients:
        with self._making:
            if not (made := self._made):
                session = boto3.Session()
                quick, uploading = (session.client("s3", config=_config(*each)) for each in (_QUICK, _UPLOADING))
                made = self._made = _Clients(session, quick, uploading)
            return made

    @contextlib.contextmanager
    def _errors(self, read: str | None = None, kind: type[StorageError] = StorageError) -> Iterator[None]:
        """Looking for credentials can raise anything, and none of it is any one recording's fault."""
        try:
            yield
        except Exception as error:
            answer = error.response.get("Error", {}) if isinstance(error, exceptions.ClientError) else {}
            if read and answer.get("Code") == "NoSuchKey":
                raise lacks(self.location, read) from None
            if not isinstance(error, UNANSWERED):
                self._made = None  # a session never reads a file of credentials again, though it has been renewed
            raise kind(f"cannot use {self.location}: {cause_of(error, self.http_address)}") from None


def is_amazon(endpoint: str) -> bool:
    return bool(_AMAZON.fullmatch(urlsplit(endpoint).hostname or ""))


def _config(connect_seconds: float, answer_seconds: float) -> Config:
    """The standard mode tries three times, after time-outs, throttling and 5xx. AWS_MAX_ATTEMPTS changes that."""
    return Config(
        retries={"mode": "standard"},
        connect_timeout=connect_seconds,
        read_timeout=answer_seconds,
        max_pool_connections=2 * REQUESTS,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )


def _md5(content: BinaryIO) -> str:
    start, digest = content.tell(), hashlib.md5(usedforsecurity=False)
    while block := content.read(_BLOCK):
        digest.update(block)
    content.seek(start)
    return base64.b64encode(digest.digest()).decode()


def _without_password(url: str) -> str:
    return re.sub(r"//.*@", "//", url)
