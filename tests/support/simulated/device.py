"""A simulated `cuda:1`. Its tensors hold their values on the CPU, and follow a GPU's rules.

Mixing devices raises, as torch does. Whatever a CUDA graph could not capture is counted: waiting
for a value, an output whose shape depends on values, and a copy to or from the host.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

GPU, CPU = torch.device("cuda", 1), torch.device("cpu")
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_SYNCS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "unique_consecutive", "masked_select", "bincount"),
}
_INDEXING = "__getitem__", "__setitem__"
# These take tensors on two devices.
_ACROSS = "copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as"


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(*values):
    """torch's `tree_leaves` would take most of the simulation's time."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += _tensors(*(value.values() if isinstance(value, dict) else value))
    return found


def _is_gpu(device):
    # A bare "cuda" is the current device, which this process has not chosen.
    device = torch.device(device if not isinstance(device, int) else f"cuda:{device}")
    assert device.type != "cuda" or device == GPU, f"{device} is not this rank's device"
    return device == GPU


class _Launches(TorchDispatchMode):
    """Lists torch's operators, but for those that only allocate or make a view."""

    def __init__(self, names):
        super().__init__()
        self._names = names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or "empty" in operator.name() or "view" in operator.name()):
            self._names.append(operator.name())
        return operator(*args, **kwargs or {})


class SimulatedDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.syncs, self.launches = [], []

    def counting(self):
        """A context in which `launches` starts anew, and gets torch's operators too."""
        self.launches.clear()
        return _Launches(self.launches)

    def _move(self, name, tensor, args, kwargs):
        like = next(iter(_tensors(args, kwargs)), None)
        given = (*args, *kwargs.values())
        places = [x for x in given if isinstance(x, torch.device | str) or type(x) is int]
        to_gpu = is_on_gpu(tensor if like is None else like) if not places else _is_gpu(places[0])
        to_gpu = to_gpu and name != "cpu"
        if places and places[0] in ("meta", torch.device("meta")):
            return tensor.to("meta"), False
        dtype = next((x for x in given if isinstance(x, torch.dtype)), None)
        moves = to_gpu != is_on_gpu(tensor)
        self.syncs += [name] * moves
        dtype = dtype or (tensor if like is None else like).dtype
        return tensor.to(dtype, copy=moves or kwargs.get("copy", False)), to_gpu

    def _check(self, name, args, kwargs):
        """Returns whether the result is on the GPU."""
        inputs = _tensors(args[:1] if name == "__deepcopy__" else args, kwargs)
        if not any(map(is_on_gpu, inputs)):
            return False
        on_host = [x for x in inputs if x.ndim and not is_on_gpu(x)]
        indices = _tensors(args[1]) if name in _INDEXING else []
        if name == "numpy":
            raise TypeError("can't convert cuda:1 device type tensor to numpy")
        # The host may give the indices for a tensor on the GPU, and the values to put there.
        if on_host and not (name in _ACROSS or _indexes(name, args)):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        is_masked = any(index.dtype == torch.bool for index in indices)
        # With this many tensors, the shape of these functions' result depends on values.
        is_ragged = (name, len(inputs)) in (("where", 1), ("repeat_interleave", 2))
        if name in _SYNCS or is_masked or (is_ragged and len(args) == len(inputs)):
            self.syncs.append(name)
        self.syncs += [name] * bool(on_host and name in ("copy_", *_INDEXING))
        return name not in _ACROSS or is_on_gpu(inputs[0])

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in _PROPERTIES and is_on_gpu(args[0]):
            return _PROPERTIES[function.__self__.__name__]
        if name in ("to", "cpu", "type_as"):
            result, on_gpu = self._move(name, args[0], args[1:], kwargs)
        else:
            on_gpu = name != "__get__" and self._check(name, args, kwargs)
            if function in _device._device_constructors() and kwargs.get("device") is None:
                kwargs["device"] = _device.CURRENT_DEVICE
            if kwargs.get("device") is not None and name != "_parse_to":
                on_gpu = _is_gpu(kwargs["device"])
                kwargs["device"] = CPU if on_gpu else kwargs["device"]
            self.syncs += [name] * (on_gpu and name in ("tensor", "new_tensor"))
            result = function(*args, **kwargs)
            if name == "as_tensor" and result is args[0] and on_gpu != is_on_gpu(result):
                result = result.clone()
        inputs = _tensors(args[:1] if name == "__deepcopy__" else args, kwargs)
        given = {id(x.untyped_storage()) for x in inputs}
        for tensor in _tensors(result):
            if id(storage := tensor.untyped_storage()) not in given:
                storage.on_gpu = on_gpu
        return result


def _indexes(name, args):
    """A tensor on the GPU may be indexed from the host, and be given a slice of its values."""
    if name not in _INDEXING:
        return False
    indices = _tensors(args[1])
    values_fit = not indices or all(is_on_gpu(x) == is_on_gpu(args[0]) for x in _tensors(args[2:]))
    return values_fit and (is_on_gpu(args[0]) or not any(map(is_on_gpu, indices)))
