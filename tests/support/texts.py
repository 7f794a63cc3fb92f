"""Calibration text in the words of the tests' tokenizer."""

import random

TEXT = "\n".join(f"w{n} w{n // 2}" for n in random.Random(0).sample(range(370), 200))
