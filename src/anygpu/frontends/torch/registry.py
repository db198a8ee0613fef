"""The table of ATen's operators, under names such as "add.Tensor". One without an overload is the default one.

A function's positional parameters are the schema's arguments, in order, less those in `PLACEMENT`. Its keyword-only
parameters ask for what the parser knows:

    dtype       what to compute the first result in
    is_complex  whether that result is complex
    is_alone    whether only the first result is used, so that the others may be left out
    common      what PyTorch promotes the first two arguments to
    noise       a key for random numbers

Each result is then rounded to the dtype that PyTorch gives it.
"""

from dataclasses import dataclass

from anygpu.frontends import registry

# Where and how a tensor lies in memory. `dtype` is read off the result.
PLACEMENT = frozenset(["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"])


@dataclass(frozen=True)
class Operator(registry.Operator):
    # It only moves the elements of its first argument, which need no rounding. A complex one is moved part by part.
    moves: bool = False
    # It takes float16 as it is. Any other operator gets float32.
    takes_half: bool = False
    takes_complex: bool = False
    # It runs although nothing reads its result.
    is_check: bool = False


OPERATORS = registry.Registry(Operator)
operator = OPERATORS.register
