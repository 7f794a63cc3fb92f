"""The refusals of vLLM's own features, such as a load format or a level of sleep."""

from .refusal import Refusal, When

_LOAD: tuple[When, ...] = ("load",)

FEATURES = {
    "load-format": Refusal(
        "A load format that fills vLLM's parameters, such as `sharded_state` or `tensorizer`",
        "the load format {load_format!r} fills vLLM's parameters, which hold no packed weights",
        "Use the default one or `runai_streamer`, which read the checkpoint for any TP size",
        _LOAD,
    ),
    "object-storage": Refusal(
        "A checkpoint in object storage, such as `s3://`",
        "vLLM copies no tensors from object storage, so they cannot be checked or read there",
        "Copy the checkpoint to a folder, or put it on Hugging Face",
        _LOAD,
    ),
    "all2all-backend": Refusal(
        "Quantized experts under data parallelism with another all-to-all than vLLM's default",
        "{backend!r} works only with vLLM's own kernels for experts",
        "Use allgather_reducescatter",
        _LOAD,
    ),
    "parameters-only": Refusal(
        "`save_sharded_state`, `save_tensorized_model`, `compute_weight_checksums` and "
        "`reset_weights`",
        "it sees only vLLM's parameters, and would leave out every packed weight",
        "Use the checkpoint's own files",
        _LOAD,
    ),
    "reload-tensors": Refusal(
        "Sending tensors to a running engine, by weight transfer or as an iterator",
        "bare tensors come without their schemes and static scales, so they cannot be checked",
        "Export a checkpoint, and pass its folder to `reload_weights` as `weights_path`",
        _LOAD,
    ),
    "reload-other-config": Refusal(
        "Reloading from a checkpoint with another `config.json`",
        "its config.json differs from the served one in {key}, and vLLM would ignore that",
        "Nothing was changed; start a new engine for this checkpoint",
        _LOAD,
    ),
    "reload-other-kernels": Refusal(
        "Reloading values that need other kernels than the served ones",
        "the new values need other kernels than the engine has chosen (they differ at {path})",
        "Start a new engine for this checkpoint",
        _LOAD,
    ),
    "reload-cache-scales": Refusal(
        "Reloading other scales for an FP8 KV cache",
        "the new checkpoint has another scale here, and vLLM's FP8 cache may keep the old one",
        "Start a new engine for it, or serve with the model's dtype as --kv-cache-dtype",
        _LOAD,
    ),
    "invalid-weights": Refusal(
        "A request after sleep level 2 or a failed reload, before the weights are reloaded",
        "the engine has no valid weights, because {why}",
        "Call `reload_weights` before any request",
        _LOAD,
    ),
    "draft-layers": Refusal(
        "MTP or EAGLE layers that are read from a Brevitas checkpoint",
        "the speculative method {method!r} needs layers that a Brevitas checkpoint does not have",
        "Name a float checkpoint with those layers as the speculative `model`, or use a whole "
        "draft model or n-grams",
        _LOAD,
    ),
    "classifier-from-token": Refusal(
        "A classifier that vLLM makes from a quantized head, with `classifier_from_token`",
        "it is quantized, and for classifier_from_token vLLM takes rows of it as float weights",
        "Leave this layer in float, and export again. The classifier keeps only those rows",
        _LOAD,
    ),
    "changed-vllm": Refusal(
        "A feature whose [contracts](upgrades.md#contracts) the installed vLLM breaks",
        "it has changed what brevitas-vllm needs for {feature} ({problem})",
        "Upgrade brevitas-vllm, or use a release of vLLM that it supports",
        _LOAD,
    ),
    "batch-invariance": Refusal(
        "A dynamic per-tensor scale under `VLLM_BATCH_INVARIANT=1`",
        "its per-tensor scale spans the batch, so a token's result depends on the other requests",
        "Unset VLLM_BATCH_INVARIANT, or quantize with static scales or with one for each token",
        _LOAD,
    ),
    "engine-offload": Refusal(
        "Offloading weights with `--cpu-offload-gb` or `--offload-group-size`",
        "vLLM cannot offload packed weights, so they would all stay on the device",
        "Leave the option out; if the model does not fit, use more devices or fewer bits",
        _LOAD,
    ),
}
