"""What the plugin and the recorder both need to know about vLLM. Neither imports the other."""
