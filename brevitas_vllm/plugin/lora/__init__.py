"""LoRA adapters on quantized layers."""
