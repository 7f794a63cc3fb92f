"""Takes a tiny model of every type that transformers and vLLM know through `export` and vLLM."""
