"""Plays a plan whose inputs or outputs are larger than a binding. The host cuts and joins them."""

import dataclasses
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np

from anygpu import stopwatch
from anygpu.compiler import Compiled, Piece
from anygpu.dtypes import Array
from anygpu.engine.transfer import upload
from anygpu.plan import Port, resolve
from anygpu.runtime import Resident
from anygpu.runtime.bindings import Symbols
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.player import Finish, Player


class PiecewisePlayer(Player):
    is_whole = False

    def __init__(self, gpu: Gpu, compiled: Compiled, weights: MutableMapping[str, Any]) -> None:
        self._inputs, self._outputs, self._ports = compiled.input_pieces, compiled.output_pieces, compiled.plan.outputs
        inputs = [*compiled.plan.inputs, *(piece.port for pieces in self._inputs.values() for piece in pieces)]
        outputs = [port for port in self._ports if port.name not in self._outputs]
        outputs += [piece.port for pieces in self._outputs.values() for piece in pieces]
        plan = dataclasses.replace(compiled.plan, inputs=tuple(inputs), outputs=tuple(outputs))
        super().__init__(gpu, plan, weights, compiled.weights)

    def start(
        self,
        feeds: Mapping[str, Array | Resident],
        symbols: Symbols,
        keep: Collection[str] = (),
        is_urgent: bool = True,
    ) -> Finish:
        """Such runs are too large to overlap."""
        feeds = dict(feeds)
        for name, pieces in self._inputs.items():
            array = value.numpy() if isinstance(value := feeds[name], Resident) else value
            feeds |= {piece.port.name: array[piece.region] for piece in pieces}
        results = super().start(feeds, symbols, keep)()
        stopwatch.mark(stopwatch.DOWNLOAD)
        for port in self._ports:
            if port.name in self._outputs:
                array = self._joined(port, self._outputs[port.name], results)
                results[port.name] = upload(self.gpu, array, port.name) if port.name in keep else array
        return lambda: {port.name: results[port.name] for port in self._ports}

    def _joined(self, port: Port, pieces: list[Piece], results: dict[str, Array]) -> Array:
        array = np.empty([resolve(size, self.replay.symbols) for size in port.shape], port.dtype)
        for piece in pieces:
            array[piece.region] = results.pop(piece.port.name)
        return array
