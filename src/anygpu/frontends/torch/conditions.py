"""The sizes that a program was exported for. It may give wrong results at any others.

Checked on symbolic sizes, each condition becomes a guard of the plan, so it also holds in a web page.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import InputError, quoted
from anygpu.frontends.torch.formulas import Formula
from anygpu.frontends.torch.scalars import as_number, as_size

# A tensor's shape, or a whole number.
Sizes = Mapping[str, Any]


@dataclass(frozen=True)
class Conditions:
    # Each input's sizes, in the program's order. An integer input has one, and a constant none.
    sizes: Mapping[str, Sequence[int | Formula]]
    # By a symbol's name. None is no bound.
    ranges: Mapping[str, tuple[int | None, int | None]]
    guards: Sequence[Formula]

    @classmethod
    def of(
        cls,
        sizes: Mapping[str, Sequence[int | str]],
        ranges: Mapping[str, tuple[int | None, int | None]],
        guards: Sequence[str],
    ) -> "Conditions":
        """How an input lies in memory makes no difference to a functional program."""
        formulas = {name: [x if isinstance(x, int) else Formula(x) for x in shape] for name, shape in sizes.items()}
        return cls(formulas, ranges, [Formula(x) for x in guards if ".stride()" not in x and "storage_offset" not in x])

    def as_declared(self, declared: Mapping[str, Mapping[int, Any]]) -> "Conditions":
        """Less what PyTorch inferred for the axes that have a hint such as `Dim.AUTO`: a range, or one size."""
        sizes, ranges = {name: list(shape) for name, shape in self.sizes.items()}, dict(self.ranges)
        for name, axes in declared.items():
            for axis, hint in axes.items():
                if isinstance(size := sizes[name][axis], int):
                    size = sizes[name][axis] = Formula(f"free{len(ranges)}")
                if not hasattr(hint, "__name__"):
                    ranges[size.text] = hint.min, hint.max
        return Conditions(sizes, ranges, ())

    def symbols(self, given: Sizes) -> dict[str, Any]:
        """Raises InputError for sizes other than those declared. Inputs that are not `given` are left out."""
        symbols: dict[str, Any] = {}
        origins: dict[str, str] = {}
        # A size that is derived from another may come first.
        for place, size, formula in sorted(self._open_sizes(given), key=lambda entry: entry[2].symbol is None):
            if len(unknown := formula.symbols - symbols.keys()) == 1:
                (symbol,) = unknown
                # PyTorch lets callers derive sizes only linearly.
                offset, one = (formula.value({**symbols, symbol: at}) for at in (0, 1))
                step, origins[symbol] = one - offset or 1, place
                symbols[symbol] = size if formula.symbol else (as_size(size) - offset) // step
                self._require_range(symbol, symbols[symbol], f"{place} is {size}", offset, step)
                if formula.symbol:
                    continue
            if as_size(wanted := formula.value(symbols)) != as_size(size):
                others = " and ".join(sorted({origins[symbol] for symbol in formula.symbols} - {place}))
                reason = f"{others} calls for {wanted}" if others else "the program was exported for no such size"
                raise InputError(f"{place} is {size}, but {reason}.")
        return symbols

    def _open_sizes(self, given: Sizes) -> Iterator[tuple[str, Any, Formula]]:
        """Each with its place, for messages. The fixed ones are checked on the way."""
        for name, declared in self.sizes.items():
            is_tensor = isinstance(given.get(name), tuple)
            shape = () if name not in given else given[name] if is_tensor else (given[name],)
            if is_tensor and len(shape) != len(declared):
                raise InputError(f"input {quoted(name)} has shape {shape}, but was exported with rank {len(declared)}.")
            for axis, (size, formula) in enumerate(zip(shape, declared)):
                place = f"axis {axis} of input {quoted(name)}" if is_tensor else f"input {quoted(name)}"
                if isinstance(formula, Formula):
                    yield place, size, formula
                elif as_size(size) != formula:
                    raise InputError(
                        f"{place} is {as_size(size)}, but the program was exported for {formula} alone. To leave it "
                        "open, name it in dynamic_shapes, and give an example in which it is at least 2."
                    )

    def broken_guard(self, given: Sizes) -> str | None:
        """What the module's code took for granted while it was traced, and does not hold for these sizes."""

        def at(keys: list[str]) -> Any:
            first, *rest = keys
            if first == "flat_args":
                return given[list(self.sizes)[int(rest[0])]]
            # Items of *args are numbered, and those of **kwargs have their own names.
            spellings = [".".join(keys), f"{first}_{'.'.join(rest)}", ".".join(rest)]
            return given[next((name for name in spellings if name in given), first)]

        return next((guard.text for guard in self.guards if not as_number(guard.value({}, at))), None)

    def _require_range(self, symbol: str, value: Any, found: str, offset: int, step: int) -> None:
        """PyTorch traces as if no size were under 2, but lets 0 and 1 pass."""
        least, most = self.ranges.get(symbol, (None, None))
        if least is not None and least > 2 and as_size(value) < least:
            raise InputError(f"{found}, but the program was exported for at least {offset + step * least}.")
        if most is not None and most < 2**31 and as_size(value) > most:
            raise InputError(f"{found}, but the program was exported for at most {offset + step * most}.")
