"""The kinds of site. A site is a point in the model at which engine and reference are compared.

To add a kind, write its module and add its class to this table. `recorder` has a module for each
kind that is recorded, which says where vLLM computes it. What lies between two sites is an op, and
`ops.py` judges it.
"""

from .adapter import AdapterSite
from .attention import AttentionSite
from .attention_operands import OperandSite
from .attention_softmax import SoftmaxSite
from .base import Site
from .collective import AllReduceSite
from .embedding import EmbeddingSite
from .experts import ExpertsSite
from .linear import LinearSite
from .logits import LogitsSite
from .method_experts import MethodExpertsSite
from .norm import NormSite
from .router import RouterSite
from .row_wise import RowWiseSite
from .sampler import SamplerSite
from .unrecorded import UnrecordedLayer

SITE_KINDS: tuple[type[Site], ...] = (
    EmbeddingSite,
    NormSite,
    RowWiseSite,
    AllReduceSite,
    LinearSite,
    OperandSite,
    AttentionSite,
    SoftmaxSite,
    RouterSite,
    ExpertsSite,
    MethodExpertsSite,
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
