"""What the project knows about transformers models: their types, their names and `prepare`."""
