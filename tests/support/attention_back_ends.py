"""Worker extensions whose attention treats an FP8 cache as some of a GPU's back ends do."""

import torch

from brevitas_vllm.recorder import Recorder
from brevitas_vllm.reference_platform.attention import ReferenceAttention


def rounded(x):
    return x.to(torch.float8_e4m3fn).float()


class RoundsProbabilities(Recorder):
    def init_worker_extension(self):
        attend = ReferenceAttention._attend

        def in_fp8(impl, query, key, value, mask):
            if impl._fp8 is None:
                return attend(impl, query, key, value, mask)
            key, value = (
                x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
            )
            scores = query @ key.mT + mask
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            return rounded(256 * weights) @ value / (256 * weights.sum(-1, keepdim=True))

        ReferenceAttention._attend = in_fp8
        Recorder.init_worker_extension(self)


class RoundsQueries(Recorder):
    def init_worker_extension(self):
        ReferenceAttention.supports_quant_query_input = True
        Recorder.init_worker_extension(self)


class IgnoresScales(Recorder):
    def init_worker_extension(self):
        ReferenceAttention._entries = lambda impl, layer, *halves: (
            torch.cat(halves, -1).to(impl._fp8).view(torch.uint8)
            if impl._fp8
            else torch.cat(halves, -1)
        )
        Recorder.init_worker_extension(self)
