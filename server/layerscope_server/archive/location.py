"""Where an archive is. This imports nothing heavy, so that the collector can check an address before it starts."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from layerscope_server.errors import InputError

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")


@dataclass(frozen=True, slots=True)
class Location:
    """Where an archive is."""

    bucket: str | None
    """None for a folder."""
    path: str
    """A folder's absolute path, or the prefix within the bucket. A prefix has no slash at either end."""

    def __str__(self) -> str:
        if self.bucket:
            return f"s3://{self.bucket}/{self.path}".rstrip("/")
        return f"file://{quote(self.path, errors='surrogateescape')}"


def require_fleet_extra(module: str) -> None:
    if not importlib.util.find_spec(module):
        raise InputError(f"this needs {module}: install the fleet extra, as in `pip install '.[fleet]'`")


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]*://", text))


def parse_location(url: str) -> Location:
    """No error repeats the address, which may have been given with a password in it."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    if url and not is_url(url) and not url.lower().startswith(("s3:", "file:")):  # those lack a slash
        return Location(None, str(Path(url).expanduser().absolute()))
    if scheme == "file" and host in ("", "localhost") and path:
        return Location(None, str(Path("/", unquote(path, errors="surrogateescape"))))
    if scheme == "s3" and ("?" in rest or "@" in host or ":" in host):
        raise InputError(
            "an s3:// address holds only a bucket and a prefix; "
            "give the rest in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    if scheme == "s3" and _BUCKET.fullmatch(host):
        require_fleet_extra("boto3")
        return Location(host, "/".join(filter(None, path.split("/"))))
    raise InputError("an archive is s3://BUCKET/PREFIX, file:///ABSOLUTE/FOLDER, or a folder's path")
