"""Which input columns, and which groups of them, belong to which rank."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shard:
    """One rank's equal part of `width` input columns. By default, all of them."""

    width: int
    rank: int = 0
    ranks: int = 1

    @property
    def size(self) -> int:
        return self.width // self.ranks

    @property
    def start(self) -> int:
        return self.rank * self.size

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    def groups(self, group_size: int | None) -> slice:
        """The groups that reach into this shard. Without a size, the row is one group."""
        size = group_size or self.width
        return slice(self.start // size, -(-self.stop // size))

    def group_count(self, group_size: int | None) -> int:
        groups = self.groups(group_size)
        return int(groups.stop - groups.start)

    def cuts(self, group_size: int | None) -> bool:
        """Whether any rank's boundary lies inside a group. All ranks give the same answer."""
        return self.ranks > 1 and self.size % (group_size or self.width) != 0

    def edge_groups(self, group_size: int | None) -> list[int]:
        """The first and the last group of each rank in turn: the only ones that can be cut."""
        spans = [replace(self, rank=rank).groups(group_size) for rank in range(self.ranks)]
        return [group for span in spans for group in (span.start, span.stop - 1)]
