"""Steps of Brevitas' LLM entry point that would fail on a sound model, or change it unasked."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from brevitas.graph.gpxq import gpxq_mode

from ..utils.patching import replaced_attributes
from .unreached import report_unreached


def cast_only_new_tensors(model: Any, own_buffers: Collection[str]) -> None:
    """Makes the model's next cast leave out the buffers that it was loaded with.

    The pipeline casts the whole model for the sake of its new quantizers. That would also round the
    rotary frequencies, which vLLM keeps in float32, so Brevitas would calibrate another model.
    """

    def to(dtype: torch.dtype) -> Any:
        del model.to
        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to(dtype)
        for path in buffers.keys() & own_buffers:
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffers[path])
        return model

    model.to = to


@contextmanager
def rounding_unreached_layers() -> Iterator[None]:
    """GPTQ and its relatives remove a layer's hook only once they have updated the layer.

    On an expert that the text never reaches, the hook would stay, and raise in a later pass.
    """
    leave = gpxq_mode.__exit__

    def remove_hooks_and_leave(mode: Any, error_type: Any, *error: Any) -> None:
        leave(mode, error_type, *error)
        left = {name: x for name, x in mode.hook_dict.items() if x.id in x.hooks_dict_ref()}
        for hook in left.values():
            hook.remove()
        if left and error_type is None:
            algorithm = type(mode.gpxq_layers[next(iter(left))]).__name__
            report_unreached(list(left), algorithm)

    with replaced_attributes(gpxq_mode, __exit__=remove_hooks_and_leave):
        yield
