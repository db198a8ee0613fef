"""Finds each layer's weights in the manifest, which has them by name or by position.

By name, as in "bidirectional/forward_lstm/lstm_cell/kernel", the scopes around a layer's own name vary with the writer.
By position, as in "layers/bidirectional/forward_layer/cell/vars/0", a layer goes by its class and a number.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygpu.errors import ModelError, quoted
from anygpu.frontends.tfjs.weights import Weights
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32

# Keras 2.12 and 2.13 keep a model's layers here, and count each that has weights twice.
_OLD_LAYERS = "layercheckpointdependencies"
_INNER_FOLDERS = {"attention_output": "output"}


@dataclass(frozen=True)
class Place:
    """Where a layer stands in its model.

    Its weights' names hold one of its `names`, and perhaps its `scopes`. A cell may be on the forward `side` of a
    Bidirectional or not, and has a `depth` in a stack. `folders` are the position, with no case and no underscores.
    """

    names: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    is_forward: bool | None = None
    depth: int | None = None

    def inside(self, *folders: str) -> "Place":
        return replace(self, folders=(*self.folders, *map(_folder, folders)))


class LayerWeights:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._by_folders = {tuple(map(_folder, re.split(r"[/\\]", name))): name for name in weights.names}
        self._is_positional = any(folders[-2:-1] == ("vars",) and folders[-1].isdigit() for folders in self._by_folders)
        self._is_old = any(folders[0] == _OLD_LAYERS for folders in self._by_folders)
        self._by_word: defaultdict[str, list[str]] = defaultdict(list)
        for name in weights.names:
            for word in set(name.split("/")):
                self._by_word[word].append(name)
        self._found: dict[object, str] = {}
        self._owners: dict[str, Place] = {}

    def member(self, model: Place, class_name: str, number: int, name: str) -> Place:
        """The place of a model's layer, which has a `number` among those of its class."""
        folders = (
            (_OLD_LAYERS, f"{class_name}{2 * number or ''}")
            if self._is_old
            else ("layers", f"{class_name}{number or ''}")
        )
        return Place((name,), (*model.scopes, *model.names), model.inside(*folders).folders)

    def read(self, place: Place, roles: Sequence[str]) -> dict[str, Node]:
        """`roles` are in Keras's order. "query__kernel" is the kernel of an inner layer."""
        found = {}
        for role in roles:
            inner, _, own = role.rpartition("__")
            if self._is_positional:
                number = [other for other in roles if other.rpartition("__")[0] == inner].index(role)
                folder = place.inside(f"{_INNER_FOLDERS.get(inner, inner)}_dense") if inner else place
                # A layer that two models share is saved with the first.
                key = place.names, place.is_forward, place.depth, role
                name = self._by_folders.get((*folder.folders, "vars", str(number))) or self._found.get(key)
                self._found[key] = name or ""
            else:
                name = self._named(place, f"{inner}/{own}".lstrip("/"))
            if not name or not isinstance(weight := self._weights[name], Node):
                raise ModelError(f"its {role.replace('__', ' ')} is not in the weights manifest.")
            if not set(self._owners.setdefault(name, place).names) & set(place.names):
                raise ModelError(f"the weight {quoted(name)} could belong to it or to another layer.")
            found[role] = ir.cast(weight, FLOAT32)
        return found

    def _named(self, place: Place, role: str) -> str | None:
        """The best has the layer's name nearest to its end, then most of its scopes, and then the fewest others."""
        # Keras 3 has its own word for one role.
        endings = (f"/{role}", "/kernel") if role == "depthwise_kernel" else (f"/{role}",)
        ranks: dict[str, tuple[int, int, int]] = {}
        for own in place.names:
            for name in self._by_word.get(own.rpartition("/")[2], ()):
                _, found, rest = f"/{name}".rpartition(f"/{own}/")
                is_forward = "/forward_" in f"/{rest}"
                if found and f"/{rest}".endswith(endings) and place.is_forward in (None, is_forward):
                    scopes = sum(f"/{scope}/" in f"/{name}" for scope in (*place.scopes, *place.names))
                    rank = rest.count("/"), -scopes, name.count("/")
                    ranks[name] = min(rank, ranks.get(name, rank))
        if not ranks:
            # Keras 2 makes the weights of a Normalization outside any scope.
            return role if role in self._by_word.get(role, ()) else None
        least = min(ranks.values())
        best = [name for name, rank in ranks.items() if rank == least]
        if place.depth is not None:
            return self._of_cell(place, best, role)
        if len(best) > 1:
            raise ModelError(f"its {role} could be {quoted(best[0])} or {quoted(best[1])}.")
        return best[0]

    def _of_cell(self, place: Place, names: Sequence[str], role: str) -> str | None:
        """A stack's cells come in order, and each has a kernel."""
        if role == "kernel":
            self._found[place] = next(iter(names[place.depth :]), "")
        wanted = self._found[place].removesuffix("kernel") + role
        return wanted if wanted in names else None


def _folder(name: str) -> str:
    return name.replace("_", "").lower()
