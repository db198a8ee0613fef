"""Runs plans through wgpu. `gpu` and `executor` load it when imported, so they are not imported here."""

from anygpu.runtime.device_array import DeviceArray
from anygpu.runtime.devices import NUMPY, Device, DeviceChoice, devices, driver_advice, listing_ahead, select

__all__ = ["NUMPY", "Device", "DeviceArray", "DeviceChoice", "devices", "driver_advice", "listing_ahead", "select"]
