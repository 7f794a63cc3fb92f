"""The method for routed experts. Each layer of an expert is packed, with quantizers of its own."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ..checkpoint.schema import Layer
from ..numerics.expert_activations import ExpertActivation
from ..numerics.sharding import Shard
from ..refusals import REFUSALS, check_layer
from ..vllm_utils.row_order_probe import PROBE_DTYPE
from .forward.fused_linear import FusedLinear
from .forward.grouped_experts import group_experts
from .forward.logical_layer import LogicalLayer
from .method import BrevitasMethod, check_bias, empty_parameter
from .ranks import of_each_rank
from .served_checkpoint import ServedCheckpoint
from .shard_loader import ShardLoader

# vLLM's shard ids for gate, up and down, and the fused parameter that each belongs to.
_PARAMETER_OF = {"w1": "w13", "w3": "w13", "w2": "w2"}


def expert_names(layer: Any, prefix: str) -> list[str]:
    """Gate, up and down of each expert in turn. Without a gate, vLLM gives up the gate's place."""
    parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    experts = range(layer.moe_config.num_logical_experts)
    return [f"{prefix}.{expert}.{part}" for expert in experts for part in parts if part]


class SequentialExperts(nn.ModuleDict):
    """Runs this rank's experts one at a time. It maps each one's id to its w13 and w2."""

    kept_on_reload = ("adapters",)

    def __init__(self, activation: ExpertActivation, weights_inputs: bool) -> None:
        super().__init__()
        self.activation, self.weights_inputs = activation, weights_inputs
        self.local_ids: dict[int, int] = {}
        self.adapters = nn.ModuleDict()  # With LoRA on, it gets `gate_up` and `down`.

    def _adapted(self, name: str, x: Tensor, output: Tensor, tokens: Tensor, expert: int) -> Tensor:
        return self.adapters[name](x, output, tokens, expert) if self.adapters else output

    def _output(self, x: Tensor, tokens: Tensor, expert: int) -> Tensor:
        gate_up, down = self[str(expert)].children()
        rows = tokens, self.local_ids[expert]
        hidden = self.activation(self._adapted("gate_up", x, gate_up(x, None), *rows))
        return self._adapted("down", hidden, down(hidden, None), *rows)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        # `unique` sorts, so all ranks that share an expert reach its collectives in the same order.
        for expert in topk_ids.unique().tolist():
            if str(expert) in self:
                tokens, slots = torch.where(topk_ids == expert)
                own, weights = x[tokens], topk_weights[tokens, slots, None]
                own = own * weights.to(x.dtype) if self.weights_inputs else own
                output = self._output(own, tokens, expert).float()
                total.index_add_(0, tokens, output if self.weights_inputs else output * weights)
        return total.to(x.dtype)


def _load_w13_rows(
    layer: Any, expert: int, num_experts: int, param: nn.Parameter, rows: Tensor, shard_id: str
) -> None:
    """vLLM's loader expects all experts stacked, so `param` is shown to it as each of them."""
    stacked = nn.Parameter(param.data.expand(num_experts, -1, -1), requires_grad=False)
    # A model's subclass may expect its own layout of the fused tensors, which we do not have.
    loader: Any = RoutedExperts if layer.moe_config.has_bias else type(layer)
    loader.weight_loader(layer, stacked, rows, "w13_weight", shard_id, expert)


def _load_w2_rows(param: nn.Parameter, rows: Tensor, shard_id: str) -> None:
    """`down_proj` is row-parallel, so every rank has all of its outputs."""
    param.data.copy_(rows)


class BrevitasExpertsMethod(BrevitasMethod, FusedMoEMethodBase):
    def __init__(self, checkpoint: ServedCheckpoint, names: list[str], moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        BrevitasMethod.__init__(self, checkpoint, names)
        self.has_bias = moe.has_bias  # vllm-ascend asks the method for this.
        self._loaders: dict[tuple[int, str], ShardLoader] = {}
        self._all_ranks_group: bool | None = None

    def _check_supported(self, layer: Any) -> None:
        if not self._activation.is_known:
            name = self._activation.name
            raise REFUSALS["expert-activation"].error(layer.layer_name, activation=name)
        if model := self._vllm_config.model_config:
            for setting in self._activation.contradicted(vars(model.hf_text_config)):
                raise REFUSALS["other-activation"].error(
                    layer.layer_name, activation=self._activation.name, setting=setting
                )
        manifest = self._checkpoint.manifest
        for name in self.names:
            if name in manifest.layers:
                check_layer(manifest.layer(name).facts(in_expert=True))
                check_bias(manifest.layer(name), self.has_bias)

    def _checkpoint_layer(self, name: str, out_features: int, in_features: int) -> Layer:
        """vLLM does not add an expert's bias, so we do, as we do one from bias correction."""
        layer = super()._checkpoint_layer(name, out_features, in_features)
        return replace(layer, bias="added") if self.has_bias else layer

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        alpha, beta = layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0
        self._activation = ExpertActivation(layer.activation.value, layer.swiglu_limit, alpha, beta)
        self._set_up(layer, layer.layer_name, params_dtype)
        self._check_supported(layer)
        local_size, ranks = intermediate_size_per_partition, self.moe.tp_size
        self._shards = {
            "w13": Shard(hidden_size),
            "w2": Shard(local_size * ranks, self.moe.tp_rank, ranks),
        }
        all_layers = []
        shard_ids = ("w1", "w3", "w2") if self._activation.is_gated else ("w1", "w2")
        for expert in range(self.moe.num_logical_experts):
            *names, down_name = self.names[len(shard_ids) * expert :][: len(shard_ids)]
            for name, shard_id in zip((*names, down_name), shard_ids, strict=True):
                self.direct_loaders[name] = partial(self._load_directly, expert, shard_id)
            gate_up = [self._checkpoint_layer(n, local_size * ranks, hidden_size) for n in names]
            down = self._checkpoint_layer(down_name, hidden_size, local_size * ranks)
            all_layers += [*gate_up, down]
            if layer.expert_map_manager.map_global_to_local(expert) >= 0:
                load_rows = partial(_load_w13_rows, layer, expert, num_experts)
                self._loaders[expert, "w13"] = self._shard_loader(
                    gate_up, [local_size] * len(gate_up), self._shards["w13"], load_rows
                )
                self._loaders[expert, "w2"] = self._shard_loader(
                    [down], [hidden_size], self._shards["w2"], _load_w2_rows
                )
        self._register_parameters(layer, all_layers)

    def _load_directly(self, expert: int, shard_id: str, suffix: str, tensor: Tensor) -> bool:
        """Take each tensor that some of vLLM's models cannot load.

        Some fail on another rank's expert, or on a suffix that does not begin with `weight`. All
        load experts with biases only as fused tensors, so no probe can follow those.
        """
        loader = self._loaders.get((expert, _PARAMETER_OF[shard_id]))
        if loader is None or (self.has_bias and tensor.dtype == PROBE_DTYPE):
            return True
        if suffix.startswith("weight") and not self.has_bias:
            return False
        if suffix == "bias":
            suffix, tensor = "added_bias", tensor[:, None]
        loader.load(suffix, tensor, (shard_id,))
        return True

    def _weight_loader(
        self,
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Returns False for an expert that another rank has, as vLLM's own loader does."""
        loader = self._loaders.get((expert_id, _PARAMETER_OF[shard_id]))
        if loader:
            loader.load(vars(param)["suffix"], loaded_weight, (shard_id,))
        return loader is not None

    def make_parameters(self, suffixes: Collection[str]) -> dict[str, nn.Parameter]:
        return {
            f"{fused}_{suffix}": empty_parameter(suffix, self._weight_loader, self._dtype)
            for fused in self._shards
            for suffix in suffixes
        }

    def _agree_to_group(self, can_group: bool) -> bool:
        """Ranks that split an expert must all group or all not, or their collectives differ.

        A reload keeps the first answer, since a rank on which it has failed does not get here.
        """
        if self._all_ranks_group is None:
            answers = (
                of_each_rank(can_group, get_ep_group()) if self.moe.tp_size > 1 else [can_group]
            )
            self._all_ranks_group = all(answers)
        return self._all_ranks_group

    def process_weights_after_loading(self, layer: Any) -> None:
        # Under data parallelism, an expert is split over more ranks than the TP group has.
        gather = partial(get_ep_group().all_gather, dim=-1)
        experts: dict[int, list[list[LogicalLayer]]] = {}
        for (expert, _), loader in self._loaders.items():
            experts.setdefault(expert, []).append(self._finish_loading(loader))
        shards, top_k = list(self._shards.values()), self.moe.experts_per_token
        kind = self._activation, layer.apply_router_weight_on_input
        count = self.moe.num_logical_experts
        grouped = group_experts(experts, count, top_k, shards, gather, *kind)
        if self._agree_to_group(grouped is not None) and grouped:
            layer.brevitas = grouped
            for matmul in grouped.matmuls:
                self._log_kernels("experts", matmul.scheme, matmul.kernel_names)
            return
        if self._vllm_config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE):
            raise REFUSALS["experts-in-cuda-graph"].error(layer.layer_name)
        layer.brevitas = SequentialExperts(*kind)
        for expert, w13_and_w2 in experts.items():
            pair = [FusedLinear(*each, gather) for each in zip(w13_and_w2, shards, strict=True)]
            layer.brevitas[str(expert)] = nn.ModuleList(pair)
            layer.brevitas.local_ids[expert] = layer.expert_map_manager.map_global_to_local(expert)
            for group in (group for fused in pair for group in fused.groups):
                self._log_kernels("experts", group.scheme, group.kernel_names)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(  # type: ignore[override]
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself, and adds up the ranks afterwards."""
        return self._run(layer, "brevitas", x.shape[-1], x, topk_weights, topk_ids)
