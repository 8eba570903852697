"""Which back end serves a device."""

from gemmlab.backends.backend import Backend
from gemmlab.backends.emulated import Emulated
from gemmlab.backends.live.backend import Live
from gemmlab.backends.live.device import LiveDevice
from gemmlab.devices.device import Device

AnyDevice = Device | LiveDevice


def backend_of(device: AnyDevice) -> Backend:
    return Emulated(device) if isinstance(device, Device) else Live(device)
