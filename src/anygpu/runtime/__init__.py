"""Runs plans through wgpu. `gpu` and `player` load it when imported, so they are not imported here."""

from anygpu.runtime.devices import NUMPY, Device, DeviceChoice, devices, driver_advice, select

__all__ = ["NUMPY", "Device", "DeviceChoice", "devices", "driver_advice", "select"]
