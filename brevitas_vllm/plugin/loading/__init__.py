"""What happens to a whole model as vLLM loads and reloads it."""
