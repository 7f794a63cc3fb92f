"""Records a reference as if it were an engine, so that `export` can compare two references."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor, nn

from ..checkpoint.schema import Operand
from ..models.names import expert_of, in_tower
from ..numerics.attention import attend, latest_keys, quantized_heads
from ..numerics.cublas import summing_in_float32
from ..numerics.linear import Evaluation
from ..numerics.sharding import Shard
from ..refusals import REFUSALS
from ..utils.memory import release_freed_memory
from ..utils.nested import map_tensors
from ..vllm_utils.attention_tracing import OperandCall
from ..vllm_utils.tracing import LinearCall, OutputQuantization
from .recordings.engine_run import EngineRun
from .recordings.recording import Recording, ScheduledTokens, Step
from .recordings.requests import Request
from .references.attention import AttentionRef
from .references.reference import Reference
from .references.runner import ReferenceRunner
from .sites.attention_softmax import SoftmaxCall
from .sites.embedding import EmbeddingCall
from .sites.logits import LOGITS, LogitsCall
from .sites.router import RouterCall, router_site, watch_logits


def _linear_call(x: Tensor, evaluation: Evaluation) -> LinearCall:
    output, codes = evaluation.output, evaluation.quantized_output
    return LinearCall(
        x,
        Shard(x.shape[1]),
        output,
        torch.arange(output.shape[1]),
        tuple(evaluation.transformed),
        evaluation.quantized,
        OutputQuantization(output, codes.codes, evaluation.result) if codes else None,
    )


def attention_call(
    ref: AttentionRef, operand: Operand, x: Tensor, step: Step, device: torch.device
) -> OperandCall | SoftmaxCall:
    """For the softmax, `x` is the number of keys that each query sees."""
    layer, tokens = ref.layer, len(x)
    if operand == "softmax":
        *calls, _ = (step.calls.get(each.name) for each in layer.operands.values())
        heads = [c.output.view(tokens, -1, layer.head_size).transpose(0, 1) for c in calls if c]
        visible = latest_keys(torch.arange(tokens), x, tokens)
        output = attend(heads[0], heads[1], heads[2], visible, ref.quantize_softmax(device))
        return SoftmaxCall(output.transpose(0, 1).contiguous())
    rows = x.view(tokens, -1, layer.head_size).to(device)
    result = ref.quantizer(device)(operand, rows) if layer.operands[operand].scheme.input else rows
    quantized = map_tensors(Tensor.cpu, quantized_heads(result, tokens))
    return OperandCall(x, quantized, rows.shape[1])


@torch.no_grad()
@summing_in_float32()
def run_reference(reference: Reference, request: Request, device: torch.device) -> EngineRun:
    """The run has one rank, and the whole request in one step."""
    step = Step([ScheduledTokens("0", 0, len(request.tokens))])
    # Several modules may each stand for a part of one layer, as q, k and v do for a `qkv_proj`.
    calls_left = Counter(ref.name for ref in reference.modules.values())
    operands = reference.operands
    calls_left.update(operands.keys())

    def layer_output(name: str, x: Tensor) -> Tensor:
        calls_left[name] -= 1
        if calls_left[name] < 0:
            raise REFUSALS["called-twice"].error(name)
        if name in operands:
            step.calls[name] = attended = attention_call(*operands[name], x, step, device)
            return attended.output
        release_freed_memory()
        kind, tokens = reference.layers[name].kind, len(x)
        if tokens != len(request.tokens) and expert_of(name) is None and not in_tower(name):
            raise REFUSALS["not-by-token"].error(name, rows=tokens, tokens=len(request.tokens))
        x = x[-1:] if kind == "head" else x  # An engine computes only the last token's logits.
        evaluation = reference.evaluator(name, device)(x.to(device), None)
        is_lookup = kind == "embedding"
        call = EmbeddingCall(x, evaluation.result) if is_lookup else _linear_call(x, evaluation)
        step.calls[name] = map_tensors(lambda tensor: tensor.to("cpu", copy=True), call)
        return evaluation.result.expand(tokens, -1)

    logits: dict[int, Tensor] = {}

    def record_routing(block: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        x, topk_ids, topk_weights, *_others = args
        step.calls[router_site(block)] = RouterCall(x, topk_ids, topk_weights, logits.get(block))

    model = ReferenceRunner(reference, reference.layers)
    for number, router in model.separate_routers.items():
        watch_logits(router, partial(logits.__setitem__, number))
    for number, block in model.expert_blocks.items():
        block.experts.register_forward_pre_hook(partial(record_routing, number))
    step.calls[LOGITS] = LogitsCall(model.logits(request.model_inputs(), layer_output)[-1:])
    for name in operands.keys() - step.calls.keys():
        raise REFUSALS["attention-not-called"].error(operands[name][0].layer.name)
    return EngineRun([Recording([step])], {"0": request})
