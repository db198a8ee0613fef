"""Finds the adapter of the GPU that Ray assigned to this worker.

Ray's id leads to a UUID through NVIDIA's driver, and that to one of Vulkan's cards. wgpu tells no UUID, but lists cards
of the same name in Vulkan's order. Where a link is missing, the answer is an error, and never the first card.
"""

import sys
import warnings
from collections.abc import Sequence

from anygpu.errors import AnygpuWarning, DeviceError, quoted
from anygpu.runtime import Device, DeviceChoice, devices, driver_advice
from anygpu.tools.workers import nvidia
from anygpu.tools.workers.vulkan import Card, vulkan_cards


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
    return choice is None or (isinstance(choice, str) and choice.strip().lower() in ("gpu", "webgpu"))


def worker_device(choice: DeviceChoice, gpu_ids: Sequence[str] | None) -> DeviceChoice:
    """What to load a model on, given what the user chose and what Ray assigned."""
    if gpu_ids is None or not leaves_card_open(choice):
        return choice
    hardware = [device for device in devices() if device.is_hardware]
    if gpu_ids and (hardware or choice != "webgpu"):
        return assigned_device(gpu_ids[0])
    if hardware and len({card.uuid for card in vulkan_cards() if card.kind == "discrete"}) > 1:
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
    if not cards:
        if gpu_id == "0" and sum(device.backend == hardware[0].backend for device in hardware) == 1:
            return hardware[0]
        raise _unplaced(gpu_id, "only Vulkan can tell cards apart, and it lists none.")
    card = _assigned_card(gpu_id, cards)
    namesakes = [other for other in cards if other.name == card.name]
    adapters = [device for device in hardware if device.backend == "Vulkan" and device.name == card.name]
    if len(adapters) != len(namesakes):
        counts = f"Vulkan lists {len(namesakes)} called {quoted(card.name)} and WebGPU lists {len(adapters)}"
        raise _unplaced(gpu_id, f"{counts}, so they cannot be matched.")
    return adapters[namesakes.index(card)]


def _assigned_card(gpu_id: str, cards: Sequence[Card]) -> Card:
    if gpu_id.startswith("MIG-"):
        raise _unplaced(gpu_id, "Vulkan cannot use a MIG slice.")
    by_uuid = {card.uuid: card for card in cards}
    uuid = gpu_id[4:].lower() if gpu_id.startswith("GPU-") else nvidia.cuda_uuid(gpu_id) or nvidia.nvml_uuid(gpu_id)
    if uuid is not None:
        # CUDA takes any beginning of a UUID that is unique.
        matching = [card for known, card in by_uuid.items() if known.startswith(uuid)]
        if len(matching) != 1:
            raise _unplaced(gpu_id, f"Vulkan lists {len(matching)} cards with its UUID, {uuid}. {driver_advice()}")
        return matching[0]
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
