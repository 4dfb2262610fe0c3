"""Any device that a Paddle plug-in provides."""

from __future__ import annotations

from parity.backends.base import Backend
from parity.settings import Settings


def plugin(device_type: str, settings: Settings) -> Backend:
    """The backend of the plug-in device that `paddle.set_device` knows as `device_type`."""
    advice = "install the vendor's plug-in, or point CUSTOM_DEVICE_ROOT at its folder"
    return Backend(device_type.lower(), device_type, settings.python, advice=advice)
