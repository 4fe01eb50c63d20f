"""Recognise cameras and network streams, and name them without their secrets."""

import re
import sys
from dataclasses import dataclass, field

from yoloship.errors import ImageError

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp")

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+):/+([^/?#]*)(.*?)\s*", re.IGNORECASE | re.DOTALL)
_CAMERA = re.compile(r"(?:camera:)?([0-9]+|/dev/video[0-9]+|/dev/v4l/.+)|camera:(.+)")


@dataclass(frozen=True)
class Live:
    """A camera or a network stream."""

    name: str  # safe to show and to store
    address: str = field(repr=False)  # as FFmpeg takes it
    driver: str | None = None  # FFmpeg's input device, for a camera

    def __str__(self) -> str:
        return self.name


def parse_live(text: str, platform: str = sys.platform) -> Live | None:
    """The live source that a text names, if any."""
    if camera := _CAMERA.fullmatch(text):
        return _camera(camera[1] or camera[2], platform)
    if not (url := _URL.fullmatch(text)):
        return None
    scheme, authority, rest = url[1].lower(), url[2], url[3]
    if scheme not in SCHEMES:
        raise ImageError(f"A stream's URL starts with one of {', '.join(SCHEMES)}, not {scheme}.")
    # Cameras also carry passwords and keys in the path and the query, so only the host is shown.
    # A later @ may end a password that holds a slash; then what looks like the host is part of it.
    name = f"{scheme}://{'hidden' if '@' in rest else authority.rpartition('@')[2]}"
    return Live(name, f"{scheme}://{authority}{rest}")


def without_secrets(text: str) -> str:
    """A mistyped source, such as a URL without its scheme, fit for a message."""
    return "A source that looks like a URL" if re.search(r":[^\\].*@|://", text) else text


def _camera(device: str, platform: str) -> Live:
    name = f"camera:{device}"
    if platform == "darwin":
        return Live(name, device, "avfoundation")
    if platform != "win32":
        return Live(name, f"/dev/video{device}" if device.isdecimal() else device, "v4l2")
    if device.isdecimal():
        raise ImageError(f'{name}: Windows knows cameras by name, as in "camera:USB Camera".')
    return Live(name, f"video={device}", "dshow")
