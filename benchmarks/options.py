"""The benchmarks' options, kept out of conftest.py so that `--help` imports no torch."""

from pathlib import Path
from typing import Any

_IN_CHECKOUT = Path(__file__).with_name("history")
# A wheel ships no history and should not be written to, so it uses the working directory.
HISTORY = _IN_CHECKOUT if _IN_CHECKOUT.is_dir() else Path("benchmark-history")

OPTIONS: dict[str, dict[str, Any]] = {
    "--kernels": {"action": "store_true", "help": "make only the table of kernels"},
    "--save": {"action": "store_true", "help": "keep this run in the history"},
    "--compare": {"action": "store_true", "help": "fail on a regression since the last"},
    "--against": {"type": Path, "metavar": "FILE", "help": "compare with this saved run"},
    "--history": {"type": Path, "default": HISTORY, "metavar": "DIR", "help": "of saved runs"},
    "--record": {"type": Path, "metavar": "FILE", "help": "add each result to this file at once"},
}
