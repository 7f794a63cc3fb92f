"""Names what a model needs that the reference platform does not have."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Without a GPU, vLLM's Triton kernels are plain functions, and its compiled operators are absent.
_TRITON = re.compile(r"'function' object is not subscriptable|module 'triton[.\w]*' has no attr.*")
_OPERATOR = re.compile(r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'")


def lacks(features: Iterable[str]) -> NotImplementedError:
    return NotImplementedError(
        f"The reference platform lacks {', '.join(sorted(features))}; use a platform that has it."
    )


@contextmanager
def naming_missing_kernels() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError) as error:
        caller = traceback.extract_tb(error.__traceback__)[-1]
        if operator := _OPERATOR.fullmatch(str(error)):
            raise lacks([f"the compiled operator {operator[1]}.{operator[2]}"]) from None
        if _TRITON.fullmatch(str(error)):
            where = f"{caller.name} in {Path(caller.filename).name}"
            raise lacks([f"the Triton kernel that {where} launches"]) from None
        raise
