"""The tiles of float32 weights that torch's matmul is given when a batch has many tokens."""

_TILE_WEIGHTS = 1 << 21
_FEWEST_ROWS = 256


def tile_height(rows: int, columns: int) -> int:
    return min(rows, max(_TILE_WEIGHTS // columns, _FEWEST_ROWS))
