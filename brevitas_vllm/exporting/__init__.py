"""From Brevitas to a checkpoint: `live` reads a model in memory, and `convert` its own export."""
