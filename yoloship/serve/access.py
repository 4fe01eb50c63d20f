"""Who may use the server: holders of its key, or else programs and pages on this machine."""

import hashlib
import hmac
import ipaddress
import os
import re

from starlette.datastructures import Headers

from yoloship.errors import YoloshipError
from yoloship.serve.limits import RefusalError

KEY_VARIABLE = "YOLOSHIP_API_KEY"
# These tell nothing about the models, and a browser or a probe cannot send a key for them.
_PUBLIC_PATH = re.compile(r"/|/docs|/openapi\.json|/static/[\w.]+|/v2/health/(live|ready)")


class Access:
    def __init__(self, address: str, api_key: str | None, no_auth: bool) -> None:
        """`address` is the IP address to be bound. With no key given, the environment's is used."""
        key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
        if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise YoloshipError(
                f"The API key (--api-key or {KEY_VARIABLE}) must be one or more ASCII letters, "
                "digits and punctuation marks."
            )
        if key and no_auth:
            raise YoloshipError(f"--no-auth contradicts the API key (--api-key or {KEY_VARIABLE}).")
        if not (key or no_auth or _is_loopback(address)):
            raise YoloshipError(
                f"Other machines could reach {address}. Set {KEY_VARIABLE} to a secret that "
                "clients must send, or pass --no-auth to let anyone in."
            )
        self._digest = _digest(key) if key else None
        self._any_host = no_auth

    def __str__(self) -> str:
        if self._digest:
            return "API key required"
        return "open to anyone who can reach it" if self._any_host else "this machine only"

    def check(self, path: str, headers: Headers) -> None:
        if self._digest is None:
            self._check_browser(headers)
        elif not _PUBLIC_PATH.fullmatch(path):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            sent = headers.get("x-api-key", token if scheme.lower() == "bearer" else "")
            if not hmac.compare_digest(_digest(sent.strip()), self._digest):
                raise RefusalError(401, "Send the API key as 'Authorization: Bearer KEY'.")

    def _check_browser(self, headers: Headers) -> None:
        """Without a key, only these stop a web page from using its visitor's server."""
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*$", "", host).strip("[]")
        # DNS rebinding reaches loopback under the attacker's own name.
        if not (self._any_host or name == "localhost" or _is_loopback(name)):
            raise RefusalError(
                403,
                "This server answers only as localhost or 127.0.0.1. To reach it by another name, "
                "start it with an API key or --no-auth.",
            )
        origin = headers.get("origin")
        # A proxy may rewrite Host; the browser's own word then still holds.
        own = origin is None or headers.get("sec-fetch-site") == "same-origin"
        if not own and str(origin).lower().partition("://")[2] != host:
            raise RefusalError(403, "Pages of other sites may not use this server.")


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time shows nothing of the key's length either."""
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
