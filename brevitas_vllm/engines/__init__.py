"""Runs real vLLM engines in processes of their own, and brings their recordings back.

The caller's process never imports vLLM, so its environment stays as it is, and an engine that
fails or hangs takes only its own processes down.
"""

# vLLM otherwise reports usage, probes a public address and listens on every interface.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
