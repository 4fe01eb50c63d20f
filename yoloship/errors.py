"""Errors that the user can fix. Any other exception is a bug in yoloship."""


class YoloshipError(Exception):
    """The message names the file or option, the cause and, where there is one, the fix."""


class ModelError(YoloshipError):
    """A model file is unreadable, unsupported, or does not fit the request."""


class DataError(YoloshipError):
    """A dataset is unreadable or its labels are wrong."""


class ImageError(YoloshipError):
    """An image is unreadable or has an unsupported form."""


class DeviceError(YoloshipError):
    """A requested device or backend is absent or failed."""


class MissingExtraError(YoloshipError):
    """An optional dependency is not installed."""


class ParityError(YoloshipError):
    """An exported model does not give its source's results."""
