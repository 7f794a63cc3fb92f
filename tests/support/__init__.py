"""What several tests use: simulators, planted faults and other helpers. There is no test here."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
# Releases wrote these files, and every later one must read them.
FROZEN = ROOT / "fixtures/frozen"
FROZEN_CHECKPOINTS = "1-dense", "1-experts", "1-converted", "2-attention", "1-digests", "3-scales"
FROZEN_REPORT = FROZEN / "1-report/report.json"
