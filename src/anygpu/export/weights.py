"""The weights of all of an export's variants. Equal bytes are stored once, and no page fetches what it does not use."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from anygpu.graph.dtypes import Array
from anygpu.plan.encoding import Weights


class SharedWeights(Weights):
    """Set `user` to a variant's number before encoding its plans."""

    def __init__(self) -> None:
        super().__init__()
        self.user = 0
        self._contents: dict[object, object] = {}
        self._users: defaultdict[int, set[int]] = defaultdict(set)

    def number(self, key: object, size: int, data: Callable[[], Array]) -> int:
        # Any other key is that of state, which a page may write to.
        if isinstance(key, str) and key not in self._contents:
            self._contents[key] = hashlib.sha256(data().tobytes().ljust(size + -size % 16, b"\0")).digest()
        number = super().number(self._contents.get(key, key), size, data)
        self._users[number].add(self.user)
        return number

    def groups(self) -> Iterator[tuple[frozenset[int], list[int], Iterator[bytes]]]:
        """Each set of variants, with the numbers of the weights that only those use, and the shards that hold them."""
        groups: defaultdict[frozenset[int], list[int]] = defaultdict(list)
        for number, users in self._users.items():
            groups[frozenset(users)].append(number)
        for owners, numbers in groups.items():
            own = Weights()
            for number in numbers:
                own.number(number, self.sizes[number], self._data[number])
            yield owners, numbers, own.shards()
