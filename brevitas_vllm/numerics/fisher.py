"""A random gradient whose covariance is the Fisher information of a model's output."""

import torch
from torch import Tensor


def random_fisher_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """At the logits, the gradient of the sum of all log p, each times sqrt(p) and a random sign.

    If it is g at a layer's output, a small change d there adds (g . d)^2 / 2 to the KL divergence,
    on average. The signs are drawn on the CPU, so that they are the same for every device.
    """
    probabilities = logits.detach().float().softmax(-1)
    signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.int8)
    weights = probabilities.sqrt().mul_((2 * signs - 1).to(logits.device))
    return weights.addcmul_(probabilities, weights.sum(-1, keepdim=True), value=-1).to(logits.dtype)
