"""vLLM's own way to compare a model with its reference, as a test beside the suite's.

Both sides decode greedily. Where they first differ, each one's token must be among the other's
five likeliest. Nothing after that counts, and no value is compared.
"""

import torch

from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.lockstep.recordings.requests import Request, Sampling, random_requests
from brevitas_vllm_conformance.results import MismatchError

# As in vLLM's tests of its models, which have eight prompts.
TOP, NEW_TOKENS, SETS_OF_PROMPTS = 5, 64, 3


@torch.no_grad()
def test_top_n(engine_cache, case):
    case_model, checkpoint = engine_cache.exported(case.model)
    sets = (random_requests(case_model.model.config, seed) for seed in range(SETS_OF_PROMPTS))
    settings = {"max_tokens": NEW_TOKENS, "sampling": Sampling(logprobs=TOP)}
    requests = [Request(request.tokens, **settings) for some in sets for request in some]
    workloads = just(*requests, step_tokens=[16])
    job = Job(str(checkpoint.folder), checkpoint.manifest.dtype, case.tp, workloads)
    for request in engine_cache.engines.run(job).runs[""].requests.values():
        tokens, likeliest = request.answer, request.logprobs
        # Up to the first difference, these are the logits of the reference's own decoding.
        logits = case_model.model(torch.tensor([request.tokens + tokens[:-1]])).logits[0]
        theirs = logits[-len(tokens) :].topk(TOP).indices.tolist()
        at = next((at for at, token in enumerate(tokens) if token != theirs[at][0]), None)
        if at is not None and not (tokens[at] in theirs[at] and theirs[at][0] in likeliest[at]):
            raise MismatchError(f"new token {at} is not among the other side's top {TOP}")
