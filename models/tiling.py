"""How a picture is to be cut into tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """The options, with every default filled in."""

    split: bool
    longest_edge: int


@dataclass(frozen=True)
class Grid:
    """The result for one picture: `rows` x `columns` crops (none if it is not split), then a view of the whole."""

    rows: int = 0
    columns: int = 0

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1
