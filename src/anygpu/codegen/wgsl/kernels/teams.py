"""Joins the values of a team of threads by subgroup operations, whatever size the subgroups turn out to have.

Members that share a subgroup swap values with no barrier. A team that spans several then has one exchange through
workgroup memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.codegen.wgsl import Shader


@dataclass(frozen=True)
class Team:
    """Its `members` lie `spacing` apart. Both are powers of two, and the workgroup is whole subgroups of any size."""

    members: int
    spacing: int
    subgroup_sizes: tuple[int, int]

    @property
    def span(self) -> int:
        return self.members * self.spacing

    @property
    def may_exchange(self) -> bool:
        return self.members > 1 and self.span > self.subgroup_sizes[0]

    def number_threads(self, shader: Shader) -> None:
        """Define `place`. WGSL does not say how `thread` relates to subgroups."""
        shader.line("let place = i32(subgroup * subgroup_size + subgroup_lane);")

    def join(self, shader: Shader, names: Sequence[str], kind: str, joined: Callable[[str, str], str]) -> None:
        """Leave the whole team's result in each member's variables, which have the type `kind`."""
        least, greatest = self.subgroup_sizes
        for distance in (self.spacing << bit for bit in range(self.members.bit_length() - 1)):
            if distance < greatest:
                with shader.when(f"{distance} < subgroup_size", needed=distance >= least):
                    for name in names:
                        shader.line(f"let other_{name} = subgroupShuffleXor({name}, {distance}u);")
                        shader.line(f"{name} = {joined(name, f'other_{name}')};")
        if not self.may_exchange:
            return
        stride = f"max({least if least == greatest else 'i32(subgroup_size)'}, {self.spacing})"
        with shader.when(f"subgroup_size < {self.span}", needed=self.span <= greatest):
            for name in names:
                shader.shared(f"all_{name}", kind, shader.threads)
                shader.line(f"all_{name}[place] = {name};")
            shader.barrier()
            shader.line(f"let first = place & ~{self.span - self.spacing};")
            shader.line(*(f"{name} = all_{name}[first];" for name in names))
            with shader.block(f"for (var other = {stride}; other < {self.span}; other += {stride})"):
                shader.line(*(f"{name} = {joined(name, f'all_{name}[first + other]')};" for name in names))
