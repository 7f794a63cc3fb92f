"""The boundary to vLLM: all that we rely on in it, beyond importing its public names.

`contracts/` declares each name once, with the feature that needs it. A private name or a patch is
used only through its declaration, which `lint` enforces. Before a feature runs, `require` checks
its contracts on the installed vLLM, and refuses the feature if one is broken.

Importing this package imports no vLLM.
"""

from .availability import is_available, needs, obstacle, require, warn_of_loss
from .features import Feature

__all__ = ["Feature", "is_available", "needs", "obstacle", "require", "warn_of_loss"]
