"""An archive in an S3 bucket. The credentials, region and endpoint are wherever the AWS tools find them."""

import contextlib
import io
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import boto3
from botocore import exceptions
from botocore.config import Config

from layerscope_server.archive.location import Location
from layerscope_server.archive.storage import REQUESTS, StorageError, lacks
from layerscope_server.store.files import replacing

# The standard mode tries three times, with a random back-off, after time-outs, throttling and 5xx. AWS_MAX_ATTEMPTS
# changes that. The default time-outs of a minute would make an outage take minutes to notice.
_CONFIG = Config(retries={"mode": "standard"}, connect_timeout=5, read_timeout=30, max_pool_connections=2 * REQUESTS)
_BODY_TRIES = 3  # the library retries a request, but not a body that breaks off

_NO_CREDENTIALS = "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class Bucket:
    """Storage in S3, or in anything that speaks its API."""

    remote = True

    def __init__(self, location: Location) -> None:
        self.location, self._prefix = location, f"{location.path}/" if location.path else ""
        with self._errors():
            self._session = boto3.Session()
            self._client = self._session.client("s3", config=_CONFIG)

    def __reduce__(self) -> tuple[type["Bucket"], tuple[Location]]:
        """Another process, such as the viewer's, makes a connection of its own."""
        return Bucket, (self.location,)

    @property
    def http_address(self) -> str:
        """Of the bucket, without a signature."""
        return f"{_without_password(self._client.meta.endpoint_url).rstrip('/')}/{self.location.bucket}"

    def credentials(self) -> list[str]:
        """The key's id, its secret and any session token, for an engine in this process."""
        with self._errors():
            return [value for value in self._session.get_credentials().get_frozen_credentials()[:3] if value]

    def put(self, key: str, content: BinaryIO) -> None:
        # One PUT takes 5 GB, and a segment is 64 MiB. A multipart upload that was killed would be kept, and billed.
        with self._errors():
            self._client.put_object(Bucket=self.location.bucket, Key=self._prefix + key, Body=content)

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
            paginator = self._client.get_paginator("list_objects_v2")
            yield from paginator.paginate(Bucket=self.location.bucket, Prefix=self._prefix + prefix, **options)

    def _download(self, key: str, file: BinaryIO) -> None:
        with self._errors(key):
            for tries_left in reversed(range(_BODY_TRIES)):
                file.truncate(file.seek(0))
                body = self._client.get_object(Bucket=self.location.bucket, Key=self._prefix + key)["Body"]
                try:
                    with contextlib.closing(body):
                        return shutil.copyfileobj(body, file, 1 << 20)
                except (exceptions.HTTPClientError, exceptions.IncompleteReadError):
                    if not tries_left:
                        raise

    @contextlib.contextmanager
    def _errors(self, read: str | None = None) -> Iterator[None]:
        """A server's own message can quote the key and the signature, and the library's can quote a header."""
        try:
            yield
            return
        except exceptions.ClientError as error:
            cause = f"it answered {error.response.get('Error', {}).get('Code')} to {error.operation_name}"
            if read and " NoSuchKey " in cause:
                raise lacks(self.location, read) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            cause = _NO_CREDENTIALS
        except exceptions.SSLError as error:
            cause = f"TLS failed ({error.kwargs['error']}); AWS_CA_BUNDLE names further authorities"
        except (exceptions.ConnectionError, exceptions.ConnectionClosedError, exceptions.ReadTimeoutError):
            cause = f"there is no answer from {self.http_address}"
        except (exceptions.ProfileNotFound, exceptions.ConfigParseError, exceptions.SSOError) as error:
            cause = str(error)
        except (exceptions.BotoCoreError, ValueError) as error:
            cause = f"{type(error).__name__}; check the credentials, AWS_ENDPOINT_URL and the other AWS settings"
        raise StorageError(f"cannot use {self.location}: {cause}") from None


def _without_password(url: str) -> str:
    return re.sub(r"//.*@", "//", url)
