"""Who may use the server."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from matloom.support.errors import MatloomError

from .errors import HttpError


@dataclass(frozen=True)
class AccessRules:
    """The rules for a server on some IP address. Any but the loopback needs a key."""

    address: str
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        key = self.key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise MatloomError("A key must be printable ASCII with no spaces, and not empty.")
        if key is None and not _is_loopback(self.address):
            raise MatloomError(
                f"Other computers could reach {self.address}, so it needs a key. Set "
                "MATLOOM_API_KEY to a long random text, or leave --host out."
            )

    def check_sender(self, headers: Headers) -> None:
        """Keep web pages away from the loopback, which their browser can reach.

        A browser names a page's origin in its requests. A page whose own name has been pointed at
        the loopback need not, but then the host is that name.
        """
        if not _is_loopback(self.address):
            return
        if not _is_loopback(_host_name(headers.get("host", ""))):
            message = "This server answers only to localhost or a loopback address. Use one."
            raise HttpError(403, "host_not_allowed", message)
        if "origin" in headers:
            message = "This server does not answer web pages. Call it from a program."
            raise HttpError(403, "origin_not_allowed", message)

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self.key.encode())
        if not (is_right and scheme.lower() == "bearer"):
            message = "The key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise HttpError(401, "invalid_api_key", message)


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
