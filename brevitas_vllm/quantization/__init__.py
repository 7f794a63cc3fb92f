"""`brevitas-vllm quantize`: has Brevitas quantize a float model, by a preset or a recipe."""
