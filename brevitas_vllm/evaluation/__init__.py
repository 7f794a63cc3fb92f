"""`brevitas-vllm evaluate`: what a served checkpoint has lost and gained against its original."""
