"""Executes a plan whose inputs or outputs are larger than a binding. The host cuts and joins them."""

import dataclasses
from collections.abc import Collection, MutableMapping
from typing import Any

import numpy as np

from anygpu.compiler import Compiled, Shard
from anygpu.graph.dtypes import Array
from anygpu.plan import Port, resolve
from anygpu.runtime import DeviceArray
from anygpu.runtime.bindings import Symbols
from anygpu.runtime.device_array import upload
from anygpu.runtime.executor import Executor, Feeds, Finish
from anygpu.runtime.gpu import Gpu
from anygpu.support import stopwatch


class ShardedExecutor(Executor):
    is_whole = False

    def __init__(self, gpu: Gpu, compiled: Compiled, weights: MutableMapping[str, Any]) -> None:
        self._inputs, self._outputs, self._ports = compiled.input_shards, compiled.output_shards, compiled.plan.outputs
        inputs = [*compiled.plan.inputs, *(shard.port for shards in self._inputs.values() for shard in shards)]
        outputs = [port for port in self._ports if port.name not in self._outputs]
        outputs += [shard.port for shards in self._outputs.values() for shard in shards]
        plan = dataclasses.replace(compiled.plan, inputs=tuple(inputs), outputs=tuple(outputs))
        super().__init__(gpu, plan, weights, compiled.weights)

    def start(self, feeds: Feeds, symbols: Symbols, keep: Collection[str] = (), is_urgent: bool = True) -> Finish:
        """Such runs are too large to overlap."""
        feeds = dict(feeds)
        for name, shards in self._inputs.items():
            array = value.numpy() if isinstance(value := feeds[name], DeviceArray) else value
            feeds |= {shard.port.name: array[shard.region] for shard in shards}
        results = super().start(feeds, symbols, keep)()
        stopwatch.mark(stopwatch.DOWNLOAD)
        for port in self._ports:
            if port.name in self._outputs:
                array = self._joined(port, self._outputs[port.name], results)
                results[port.name] = upload(self.gpu, array, port.name) if port.name in keep else array
        return lambda: {port.name: results[port.name] for port in self._ports}

    def _joined(self, port: Port, shards: list[Shard], results: dict[str, Array]) -> Array:
        array = np.empty([resolve(size, self.replay.symbols) for size in port.shape], port.dtype)
        for shard in shards:
            array[shard.region] = results.pop(shard.port.name)
        return array
