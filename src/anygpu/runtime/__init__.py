"""Runs plans on a device, through one of the WebGPU libraries in `drivers`."""

from anygpu.runtime.device_array import DeviceArray
from anygpu.runtime.devices import NUMPY, Device, DeviceChoice, devices, driver_advice, select

__all__ = ["NUMPY", "Device", "DeviceArray", "DeviceChoice", "devices", "driver_advice", "select"]
