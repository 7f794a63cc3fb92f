"""`brevitas_vllm.verify`: runs a checkpoint on a real engine, and compares it in lockstep."""
