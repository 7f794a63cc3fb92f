"""Which columns, and which groups of them, belong to which rank."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shard:
    """One rank's part of `width` columns. By default, all of them.

    The columns are features of an activation: a layer's inputs, unless it is named otherwise.
    `rank` and `ranks` count parts, so a layer that does not split them has rank 0 of 1 everywhere.
    Parts are equal, as vLLM's are, unless a rotation has padded the row to an awkward width.
    """

    width: int
    rank: int = 0
    ranks: int = 1

    @property
    def start(self) -> int:
        return self.width * self.rank // self.ranks

    @property
    def stop(self) -> int:
        return self.width * (self.rank + 1) // self.ranks

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    def resized(self, width: int) -> "Shard":
        return replace(self, width=width)

    def of_all_ranks(self) -> list["Shard"]:
        return [replace(self, rank=rank) for rank in range(self.ranks)]

    def groups(self, group_size: int | None) -> slice:
        """The groups that reach into this shard. Without a size, the row is one group."""
        size = group_size or self.width
        return slice(self.start // size, -(-self.stop // size))

    def group_count(self, group_size: int | None) -> int:
        groups = self.groups(group_size)
        return int(groups.stop - groups.start)

    def cuts(self, group_size: int | None) -> bool:
        """Whether any rank's boundary lies inside a group. All ranks give the same answer."""
        size = group_size or self.width
        return any(self.width * rank // self.ranks % size for rank in range(1, self.ranks))

    def edge_groups(self, group_size: int | None) -> list[int]:
        """The first and the last group of each rank in turn: the only ones that can be cut."""
        spans = [shard.groups(group_size) for shard in self.of_all_ranks()]
        return [group for span in spans for group in (span.start, span.stop - 1)]
