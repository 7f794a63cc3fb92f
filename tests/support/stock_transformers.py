"""`python stock_transformers.py DIR...`: runs each model where Brevitas and we are not installed.

It reads `tokens.pt` beside each folder, and writes `log_probabilities.pt` there.
"""

import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(("brevitas", "brevitas_examples", "brevitas_vllm", "vllm")))

import torch  # noqa: E402
import transformers  # noqa: E402

# Brevitas runs one expert at a time. A grouped product would add them up in another order.
AS_BREVITAS = {"experts_implementation": "eager"}

for folder in map(Path, sys.argv[1:]):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, info = kind.from_pretrained(folder, output_loading_info=True, **AS_BREVITAS)
    assert not any(info.values()), info
    with torch.no_grad():
        logits = model(torch.load(folder.parent / "tokens.pt")).logits
    torch.save(logits.float().log_softmax(-1), folder.parent / "log_probabilities.pt")
