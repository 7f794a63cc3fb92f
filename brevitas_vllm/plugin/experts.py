"""vLLM's method for routed experts. Each is three packed layers, with quantizers of their own."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from vllm.config import CUDAGraphMode
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ..errors import RefusedError
from ..numerics.sharding import Shard
from .config import BrevitasConfig
from .fused_linear import FusedLinear
from .grouped_experts import group_experts
from .method import BrevitasMethod, empty_parameter
from .shard_loader import LogicalLayer, ShardLoader

_PARAMETER_OF = {"w1": "w13", "w3": "w13", "w2": "w2"}


def expert_names(layer: Any, prefix: str) -> list[str]:
    """Gate, up and down of each expert in turn."""
    parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    experts = range(layer.moe_config.num_logical_experts)
    return [f"{prefix}.{expert}.{part}" for expert in experts for part in parts]


class PackedExperts(nn.ModuleDict):
    """This rank's experts, by number. Each is a pair of layers."""

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        # Ranks that share an expert must meet in its collectives, hence the fixed order.
        for expert in chosen.unique().tolist():
            if str(expert) in self:
                gate_up, down = self[str(expert)].children()
                tokens, slots = torch.where(chosen == expert)
                gate, up = gate_up(x[tokens], None).chunk(2, dim=1)
                output = down(silu(gate) * up, None)
                total.index_add_(0, tokens, output.float() * weights[tokens, slots, None])
        return total.to(x.dtype)


def _whole_rows(parameter: nn.Parameter, rows: Tensor, shard_id: str) -> None:
    parameter.data.copy_(rows)


class BrevitasExpertsMethod(BrevitasMethod, FusedMoEMethodBase):
    def __init__(self, config: BrevitasConfig, names: list[str], moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        BrevitasMethod.__init__(self, config, names)
        self._receivers: dict[tuple[int, str], ShardLoader] = {}

    def _refuse_other_experts(self, layer: Any) -> None:
        layers = self._config.manifest.layers.keys() & self.names
        schemes = [self._config.manifest.layer(name).scheme for name in layers]
        others = {
            f"the activation {layer.activation.value}": layer.activation.value != "silu",
            "a limit on the activation": layer.swiglu_limit is not None,
            "biases": self.moe.has_bias,
            "routing weights on their inputs": layer.apply_router_weight_on_input,
            "output quantizers": any(scheme.output for scheme in schemes),
        }
        if cause := next((what for what, found in others.items() if found), None):
            raise RefusedError(
                f"{layer.layer_name}: quantized experts with {cause} cannot be served. Leave the "
                "experts in float, and export again."
            )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._refuse_other_experts(layer)
        self._begin(layer, layer.layer_name, params_dtype)
        own, ranks = intermediate_size_per_partition, self.moe.tp_size
        self._shards = {
            "w13": Shard(hidden_size),
            "w2": Shard(own * ranks, self.moe.tp_rank, ranks),
        }
        members = []
        for expert in range(len(self.names) // 3):
            *names, last = self.names[3 * expert : 3 * expert + 3]
            gate_up = [self._member(name, own * ranks, hidden_size) for name in names]
            down = self._member(last, hidden_size, own * ranks)
            members += [*gate_up, down]
            if layer.expert_map_manager.map_global_to_local(expert) >= 0:
                loader = partial(self._own_rows, layer.weight_loader, expert, num_experts)
                self._receivers[expert, "w13"] = ShardLoader(
                    gate_up, [own, own], 0, self._shards["w13"], self._dtypes, loader
                )
                self._receivers[expert, "w2"] = ShardLoader(
                    [down], [hidden_size], 0, self._shards["w2"], self._dtypes, _whole_rows
                )
        self._register(layer, members)

    @staticmethod
    def _own_rows(
        loader: Any, expert: int, experts: int, parameter: nn.Parameter, rows: Tensor, shard_id: str
    ) -> None:
        """vLLM's loader for one expert's gate and up, on a parameter that holds just that one."""
        stacked = nn.Parameter(parameter.data.expand(experts, -1, -1), requires_grad=False)
        loader(stacked, rows, "w13_weight", shard_id, expert)

    def _load(
        self,
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        receiver = self._receivers.get((expert_id, _PARAMETER_OF[shard_id]))
        if receiver:
            receiver.load(vars(param)["suffix"], loaded_weight, (shard_id,))
        return receiver is not None

    def parameters(self, suffixes: Collection[str]) -> dict[str, nn.Parameter]:
        return {
            f"{half}_{suffix}": empty_parameter(suffix, self._load, self._dtype)
            for half in self._shards
            for suffix in suffixes
        }

    def process_weights_after_loading(self, layer: Any) -> None:
        # Under data parallelism an expert is split over more ranks than the TP group has.
        gather = partial(get_ep_group().all_gather, dim=-1)
        experts: dict[int, list[list[LogicalLayer]]] = {}
        for (expert, _), receiver in self._receivers.items():
            experts.setdefault(expert, []).append(self._take_members(receiver))
        shards = list(self._shards.values())
        if grouped := group_experts(experts, len(self.names) // 3, shards, gather):
            layer.brevitas = grouped
            products = grouped.gate_up, grouped.down
            for half, members in zip(products, next(iter(experts.values())), strict=True):
                self._announce("experts", members[0].layer.scheme, half.kernel_names)
            return
        if self._engine.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE):
            raise RefusedError(
                f"{layer.layer_name}: these experts must run one at a time, which a CUDA graph "
                "cannot capture. Pass -cc.cudagraph_mode=NONE; or give them all one scheme, with "
                "no transform, branch, bias or dynamic per-tensor scale."
            )
        layer.brevitas = PackedExperts()
        for expert, halves in experts.items():
            pair = [FusedLinear(*half, gather) for half in zip(halves, shards, strict=True)]
            layer.brevitas[str(expert)] = nn.ModuleList(pair)
            for part in (part for fused in pair for part in fused.parts):
                self._announce("experts", part.scheme, part.kernel_names)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(  # type: ignore[override]
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself, and adds up the ranks afterwards."""
        return self._run(layer, "brevitas", x.shape[-1], x, topk_weights, topk_ids)
