"""The kinds of site. A site is a point in the model at which engine and reference are compared.

To add a kind, write its module and add its class to this table. `engines/recorder` has a module of
the same name for each kind that is recorded, which says where vLLM computes it.
"""

from .adapter import AdapterSite
from .attention import AttentionSite
from .attention_operands import OperandSite
from .attention_softmax import SoftmaxSite
from .base import Site
from .embedding import EmbeddingSite
from .experts import ExpertsSite
from .linear import LinearSite
from .logits import LogitsSite
from .router import RouterSite
from .sampler import SamplerSite
from .unrecorded import UnrecordedLayer

SITE_KINDS: tuple[type[Site], ...] = (
    EmbeddingSite,
    LinearSite,
    OperandSite,
    AttentionSite,
    SoftmaxSite,
    RouterSite,
    ExpertsSite,
    LogitsSite,
    SamplerSite,
    AdapterSite,
)
# For an engine whose model runs without any hook.
UNRECORDED_SITE_KINDS: tuple[type[Site], ...] = (
    UnrecordedLayer,
    LogitsSite,
    SamplerSite,
    AdapterSite,
)
