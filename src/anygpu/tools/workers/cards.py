"""Finds the adapter of the GPU that Ray assigned to this worker.

Ray's id leads to a UUID through NVIDIA's driver, and that to one of the cards that Dawn lists on Vulkan. Where a link
is missing, the answer is an error, and never the first card.
"""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.errors import AnygpuWarning, DeviceError, quoted
from anygpu.runtime import Device, DeviceChoice, devices, driver_advice
from anygpu.runtime.devices import each_device, or_default
from anygpu.runtime.drivers import LIBRARIES, adapters
from anygpu.tools.workers import nvidia

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}


@dataclass(frozen=True)
class Card:
    """One that only wgpu lists has no `uuid` and no `pci`."""

    name: str
    vendor_id: int
    kind: str
    uuid: str | None
    pci: str | None


def vulkan_cards() -> list[Card]:
    listed = [adapter for _, adapter in adapters() if adapter.backend == "Vulkan"]
    return [Card(x.name, x.vendor_id, _KINDS.get(x.kind, "other"), x.uuid, x.pci) for x in listed]


def count_discrete(cards: Sequence[Card]) -> int:
    """A card that has two drivers is listed twice."""
    return len({card.uuid or number for number, card in enumerate(cards) if card.kind == "discrete"})


def assigned_ids() -> tuple[str, ...] | None:
    """The GPUs that Ray gave to this task or actor. None outside Ray's workers."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    return tuple(sorted(map(str, ray.get_gpu_ids())))


def leaves_card_open(choice: DeviceChoice) -> bool:
    return choice is None or (isinstance(choice, str) and choice.strip().lower() in ("gpu", "webgpu", *LIBRARIES))


def worker_device(choice: DeviceChoice, gpu_ids: Sequence[str] | None) -> DeviceChoice:
    """What to load a model on, given what the user chose and what Ray assigned."""
    choice = or_default(choice)
    if gpu_ids is None or not leaves_card_open(choice):
        return choice
    hardware = [device for device in devices() if device.is_hardware]
    wanted = str(choice).strip().lower()
    if gpu_ids and (hardware or wanted not in ("webgpu", *LIBRARIES)):
        assigned = assigned_device(gpu_ids[0])
        if wanted not in LIBRARIES:
            return assigned
        for device in each_device(wanted):
            if device.index == assigned.index:
                return device
        raise _unplaced(gpu_ids[0], f"{wanted} does not list {assigned}.")
    if hardware and count_discrete(vulkan_cards()) > 1:
        raise DeviceError(
            "Ray assigned no GPU to this worker, and the machine has several, so all workers would share the first. "
            "Give map_batches num_gpus=1 or a fraction. If Ray does not count the cards, start it with --num-gpus. "
            "To share one on purpose, name it as the device."
        )
    return choice


def assigned_device(gpu_id: str) -> Device:
    hardware = [device for device in devices() if device.is_hardware]
    if not hardware:
        raise _unplaced(gpu_id, f"this machine has no hardware adapter. {driver_advice()}")
    cards = [card for card in vulkan_cards() if card.kind != "software"]
    if not any(card.uuid for card in cards):
        if gpu_id == "0" and sum(device.backend == hardware[0].backend for device in hardware) == 1:
            return hardware[0]
        raise _unplaced(gpu_id, "only Vulkan can tell cards apart, and Dawn lists none on it.")
    uuid = _assigned_card(gpu_id, cards).uuid
    return next(device for device in hardware if device.uuid == uuid)


def _assigned_card(gpu_id: str, cards: Sequence[Card]) -> Card:
    if gpu_id.startswith("MIG-"):
        raise _unplaced(gpu_id, "Vulkan cannot use a MIG slice.")
    by_uuid = {card.uuid: card for card in cards if card.uuid}
    uuid = gpu_id[4:].lower() if gpu_id.startswith("GPU-") else nvidia.cuda_uuid(gpu_id) or nvidia.nvml_uuid(gpu_id)
    if uuid is not None:
        # CUDA takes any beginning of a UUID that is unique.
        matching = [card for known, card in by_uuid.items() if known.startswith(uuid)]
        if len(matching) != 1:
            raise _unplaced(gpu_id, f"Dawn lists {len(matching)} cards with its UUID, {uuid}. {driver_advice()}")
        return matching[0]
    if unknown := [card.name for card in cards if not card.uuid and card.kind != "integrated"]:
        raise _unplaced(gpu_id, f"Dawn does not list {quoted(unknown[0])}, so ids and cards cannot be matched.")
    counted = [card for card in by_uuid.values() if card.kind == "discrete"] or list(by_uuid.values())
    if not gpu_id.isdecimal() or int(gpu_id) >= len(counted):
        raise _unplaced(gpu_id, f"Vulkan lists only {len(counted)}, and no driver tells which is meant.")
    if len(counted) > 1:
        if len({card.vendor_id for card in counted}) > 1 or not all(card.pci for card in counted):
            raise _unplaced(gpu_id, "no driver tells which card is meant, and they have no order to go by.")
        message = "No driver tells which card Ray means, so anygpu numbers them by PCI address. Other programs may not."
        warnings.warn(message, AnygpuWarning, stacklevel=1)
    return sorted(counted, key=lambda card: card.pci or "")[int(gpu_id)]


def _unplaced(gpu_id: str, cause: str) -> DeviceError:
    return DeviceError(f"Ray assigned GPU {quoted(gpu_id)} to this worker, but {cause}")
