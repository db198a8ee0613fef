"""Changes to numbers, lists and bytes, whatever the format."""

import copy
import math

import numpy as np

_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-3, 1e-30, 1e3, 1e6, 1e30, -1e30, math.inf, -math.inf, math.nan)


def integer(random, old, bits=64):
    """Near the old one, small, at an edge, or of any magnitude. It wraps to a signed integer of so many bits."""
    edge = 2 ** random.choice((7, 8, 15, 16, 31, 31, 32, 63)) - random.randrange(2)
    wide = int(2 ** random.uniform(3, 34))
    new = random.choice(
        (old + 1, old - 1, 2 * old, -old, 0, -1, *random.sample(range(-4, 9), 2), edge, -edge, wide, wide)
    )
    return (new + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def number(random, old, bits=64):
    return random.choice(_FLOATS) if isinstance(old, float) else integer(random, old, bits)


def change_list(random, items):
    """Drops, repeats or swaps items, in place."""
    if not items:
        return
    a, b = random.randrange(len(items)), random.randrange(len(items))
    match random.randrange(8):
        case 0 | 1 | 2:
            del items[a]
        case 3 | 4:
            items.insert(b, copy.deepcopy(items[a]))
        case 5:
            items.extend([copy.deepcopy(items[a]) for _ in range(random.choice((2, 8, 40, 70)))])
        case 6:
            del items[:]
        case _:
            moved = copy.deepcopy(items[a])
            del items[a]
            items.insert(b, moved)


def change_elements(random, array):
    """Changes one element of a flat array in place, or all of them."""
    if array.size and array.dtype.kind in "iuf":
        place = random.randrange(array.size)
        new = np.array(number(random, array[place].item()))
        with np.errstate(all="ignore"):
            array[slice(None) if random.random() < 0.2 else place] = new.astype(array.dtype)


def changed_bytes(random, data):
    data = bytearray(data or b"\0")
    at, length = random.randrange(len(data)), random.choice((1, 2, 4, 16))
    match random.randrange(10):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + length]
        case 2:
            data[at:at] = random.randbytes(length)
        case 3:
            start = random.randrange(len(data))
            data[at : at + length] = data[start : start + length]
        case 4:
            data[at & ~3 : (at & ~3) + 4] = integer(random, data[at], 32).to_bytes(4, "little", signed=True)
        case 5 | 6:
            data[at] = random.choice((0, 1, 127, 128, 255, random.randrange(256)))
        case _:
            data[at] ^= 1 << random.randrange(8)
    return bytes(data)
