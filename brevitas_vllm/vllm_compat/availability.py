"""Which features the installed vLLM allows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from .contracts import CONTRACTS
from .features import Feature


@cache
def obstacle(feature: Feature) -> str | None:
    """What the first of the feature's broken contracts says."""
    problems = (each.problem() for each in CONTRACTS if each.feature is feature)
    return next(filter(None, problems), None)


@cache
def warn_of_loss(feature: Feature, problem: str) -> None:
    """Once, for a feature that cannot be refused or need not be."""
    message = "This vLLM has changed what brevitas-vllm needs for %s: %s."
    logging.getLogger("vllm.brevitas").warning(message, feature, problem)


def is_available(feature: Feature) -> bool:
    """Warns if it is not."""
    if problem := obstacle(feature):
        warn_of_loss(feature, problem)
    return problem is None


def require(feature: Feature) -> None:
    if problem := obstacle(feature):
        raise feature.refusal(problem)


@contextmanager
def needs(feature: Feature) -> Iterator[None]:
    """`require`, around the imports of the modules that only this feature uses."""
    require(feature)
    try:
        yield
    except ImportError as error:
        raise feature.refusal(str(error)) from error
