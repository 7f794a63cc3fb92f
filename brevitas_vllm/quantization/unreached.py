"""Tells the user of layers that the calibration text gave no input, as may happen to experts."""

import sys
from collections.abc import Sequence

_NAMED = 6


def report_unreached(names: Sequence[str], algorithm: str) -> None:
    listed = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
    print(
        f"The calibration text never reaches {len(names)} layers, so their weights are rounded "
        f"without {algorithm}: {listed}. More text, or more varied text, may reach them.",
        file=sys.stderr,
    )
