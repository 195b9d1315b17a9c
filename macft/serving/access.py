"""Whom the user has let in beside this machine's own programs, with `--allow-host` and `--allow-origin`."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from macft.errors import MacftError

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Access:
    """The `Host` and `Origin` headers that a server on loopback accepts. By default they must name loopback."""

    hosts: frozenset[str] = frozenset()
    origins: frozenset[str] = frozenset()
    """As a browser writes them."""

    @staticmethod
    def parse(hosts: Sequence[str], origins: Sequence[str]) -> "Access":
        """Reads the options' values. A port after a host, and a path after an origin, are dropped."""
        return Access(frozenset(map(_parse_host, hosts)), frozenset(map(_parse_origin, origins)))

    def allows_host(self, header: str) -> bool:
        host = _host_of(f"//{header}")
        return is_loopback(host) or host in self.hosts

    def allows_origin(self, header: str) -> bool:
        return header in self.origins or is_loopback(_host_of(header))

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Lets the allowed origins' pages read the responses. A browser hides them from any other page."""
        if not self.origins:
            return app
        return CORSMiddleware(app, sorted(self.origins), allow_methods=["GET", "POST"], allow_headers=["*"])


def is_loopback(host: str | None) -> bool:
    """Tells whether a host name or an address can only mean this machine."""
    if host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _parse_host(text: str) -> str:
    host = _host_of(text.strip() if "//" in text else f"//{text.strip()}")
    if not host or "*" in host or "," in host:
        raise MacftError(f"--allow-host takes one host name, such as host.docker.internal, and not {text[:80]!r}.")
    return host


def _parse_origin(text: str) -> str:
    error = MacftError(
        f"--allow-origin takes one page's address, such as http://localhost:3000, and not {text[:80]!r}."
    )
    host = _host_of(text.strip())
    if not host or "*" in host or "," in text:
        raise error
    url = urlsplit(text.strip())
    try:
        port = url.port
    except ValueError:
        raise error from None
    if not url.scheme:
        raise error
    origin = f"{url.scheme}://[{host}]" if ":" in host else f"{url.scheme}://{host}"
    if port is None or port == _DEFAULT_PORTS.get(url.scheme):
        return origin
    return f"{origin}:{port}"


def _host_of(url: str) -> str | None:
    """Returns a URL's host, or None if the URL is malformed or hides its host behind a user name."""
    if "@" in url:
        return None
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
