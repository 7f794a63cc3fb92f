"""`convert --to compressed-tensors`: a checkpoint that engines serve without the plugin."""
