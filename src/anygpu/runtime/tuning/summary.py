"""What a tuning found."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import printable
from anygpu.runtime.timing import HOST_CLOCK
from anygpu.support.display import counted, table, time_text


@dataclass(frozen=True)
class Tuning:
    """The times are a run's GPU time with the default kernels, and with the chosen ones."""

    before_ms: float
    after_ms: float
    kernels: Sequence[Mapping[str, Any]]
    # Candidates that the time did not suffice for.
    untried: int
    folder: str
    clock: str

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        changed = [kernel for kernel in self.kernels if kernel["kernel"] != kernel["default"]]
        changed.sort(key=lambda kernel: kernel["uses"] * (kernel["ms"] - kernel["default_ms"]))
        tried = counted(sum(kernel["tried"] for kernel in self.kernels), "candidate")
        lines = [f"Tried {tried} of {counted(len(self.kernels), 'kernel')}, and left {self.untried:,} untried."]
        if changed:
            rows = [
                [
                    k["signature"].rpartition("> ")[2],
                    k["uses"],
                    *map(time_text, (k["default_ms"], k["ms"])),
                    k["kernel"],
                ]
                for k in changed
            ]
            lines += ["", *table(["Result", "Uses", "Default", "Tuned", "Kernel"], rows, ["Uses", "Default", "Tuned"])]
            lines += ["", f"GPU time went from {time_text(self.before_ms)} to {time_text(self.after_ms)} a run."]
        else:
            lines.append(f"None gains more than the noise, so GPU time stays {time_text(self.before_ms)} a run.")
        if self.clock == HOST_CLOCK:
            lines.append(
                "This device gives no timestamps, so kernels were timed on the host's clock, which is coarser."
            )
        for kernel in self.kernels:
            lines += [f"Rejected, as it failed or disagreed with the default: {name}" for name in kernel["rejected"]]
        return "\n".join([*lines, printable(f"Results are kept in {self.folder}")])
