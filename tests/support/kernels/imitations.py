"""Our imitations, in torch, of the arithmetic of vLLM's compiled GPU kernels, from its source."""

import torch


def fast_accumulation(x, weight, promote_every=None):
    """Hopper's FP8 products: each step of 32 truncates all its terms to 13 fraction bits.

    With `promote_every`, the sum moves to float32 after that many inputs.
    """
    total = partial = x.new_zeros(len(x), len(weight), 1, dtype=torch.float32)
    for start in range(0, x.shape[1], 32):
        products = x[:, None, start : start + 32].float() * weight[:, start : start + 32].float()
        terms = torch.cat([partial, products], dim=2)
        unit = torch.exp2(terms.abs().amax(2, keepdim=True).frexp().exponent - 14.0)
        partial = ((terms / unit).trunc() * unit).sum(2, keepdim=True)
        if promote_every and (start + 32) % promote_every == 0:
            total, partial = total + partial, torch.zeros_like(partial)
    return (total + partial)[..., 0]


def stream_k(x, weight, slices):
    """Humming's blocks each sum a slice of the inputs in float32, and add to the 16-bit output."""
    pairs = zip(x.float().chunk(slices, 1), weight.float().chunk(slices, 1), strict=True)
    return sum((own @ columns.T).to(x.dtype) for own, columns in pairs)


def machete_weights(codes, scale, offset):
    """One fused multiply-add. The `offset` is minus the scale times the zero-point, rounded."""
    return (codes.double() * scale.double() + offset.double()).to(scale.dtype)
