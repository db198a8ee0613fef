"""Runs plans through wgpu. `gpu` and `player` load it when imported, so they are not imported here."""

from anygpu.runtime.devices import NUMPY, Device, DeviceChoice, devices, driver_advice, listing_ahead, select
from anygpu.runtime.resident import Resident

__all__ = ["NUMPY", "Device", "DeviceChoice", "Resident", "devices", "driver_advice", "listing_ahead", "select"]
