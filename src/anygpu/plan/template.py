"""A shader as its builder leaves it: with gaps, from which come its plain form and its layered ones."""

from collections.abc import Collection
from string import Template
from typing import NamedTuple


class ShaderTemplate(NamedTuple):
    """Each index into a buffer stands between `${in_NAME}(` and `)`. `main` begins with `$layer`."""

    text: str
    buffers: tuple[str, ...]

    def code(self, layers: int = 1, shared: Collection[int] = ()) -> str:
        """With several layers it serves that many runs at once, one for each z of its grid.

        Each buffer is then cut into equal parts, but for the `shared` bindings, and no index leaves its part.
        """
        cut = [name for number, name in enumerate(self.buffers) if layers > 1 and number not in shared]
        gaps = {f"in_{name}": f"in_{name}" * (name in cut) for name in self.buffers}
        parts = [Template(self.text).substitute(gaps, layer=" run_layer = i32(group_id.z);" * (layers > 1))]
        parts += ["var<private> run_layer: i32;\n"] * (layers > 1)
        parts += [
            f"fn in_{name}(index: i32) -> i32 {{\n    let size = arrayLength(&{name}) / {layers}u;\n"
            "    return run_layer * i32(size) + i32(min(u32(index), size - 1u));\n}\n"
            for name in cut
        ]
        return "\n".join(parts)
