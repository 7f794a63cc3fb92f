"""The conformance suite: a real vLLM engine against the real Brevitas forward. Private."""
