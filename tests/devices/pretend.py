"""A GPU for machines that have none. Its tensors hold real values on the CPU, and obey its rules.

Within `pretend("cuda")` or `pretend("mps")`, torch finds that device. What the real one refuses
raises `DeviceError`, and each time that the host would wait for it is counted. It knows nothing of
the real one's kernels, rounding or memory.

A tensor is on the device if its storage carries a mark, so views and parameters follow by
themselves. The rules hold for each call from Python, and not inside the backward pass.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sites.client.site import release_backbone

_MEMORY = 8 * 2**30
_PACKAGES = ("fedsim.", "sites.", "server.", "dashboard.", "tests.")
# Each gives the host a value, or a tensor whose shape depends on values, or checks its result.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("__format__", "__repr__", "equal", "allclose", "is_nonzero"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    *("linalg_cholesky", "linalg_solve", "linalg_inv", "linalg_eigh", "linalg_svd"),
}
# Of their other tensors, these read only the shape.
_SHAPED_LIKE = {"view_as", "reshape_as", "expand_as", "_has_compatible_shallow_copy_type"}
# These take no number from the CPU in the form of a tensor.
_STRICT = {"stack", "cat", "matmul", "linear"}


class DeviceError(BaseException):
    """No `Exception`, so that it reaches the test with its traceback from within a site."""


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _marked(tensor, mark="on_device"):
    return hasattr(tensor.untyped_storage(), mark)


def _caller():
    frame = sys._getframe()
    while frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_PACKAGES) and module not in (__name__, "fedsim.backbone.device"):
            break
        frame = frame.f_back
    return f"{module}:{frame.f_lineno}"


class _Rules(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.waits = Counter()
        """By the module and line that waited."""
        self.calls = 0
        """Those that worked on the device."""

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "__set__":
            if func.__self__ is Tensor.grad and args[1] is not None:
                self._together("grad", args, strict=True)
            return func(*args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return self._pinned(args[0])
        if name in _SHAPED_LIKE or name == "_parse_to":
            result = func(*args, **kwargs)
            return self._placed(result) if name != "_parse_to" and _marked(args[0]) else result
        if kwargs.get("device") is not None or name in ("tensor", "as_tensor", "new_tensor"):
            return self._make(func, args, kwargs)
        if kwargs.get("pin_memory"):
            return self._pinned(func(*args, **kwargs | {"pin_memory": False}))
        tensors = [*_tensors(args), *_tensors(kwargs.values())]
        if not any(map(_marked, tensors)):
            return func(*args, **kwargs)
        self.calls += 1
        if name == "copy_":
            if _marked(args[0]) != _marked(args[1]):
                self._cross(args[1], kwargs.get("non_blocking", args[2:] == (True,)))
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            self._index(*args)
            if not _marked(args[0]):
                return func(*args)
        else:
            self._compute(name, tensors, args, kwargs)
        return self._placed(func(*args, **kwargs))

    def _wait(self):
        self.waits[_caller()] += 1

    def _is_device(self, device):
        return isinstance(device, int) or torch.device(device).type == self.device.type

    def _placed(self, result):
        for tensor in _tensors([result]):
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise DeviceError("MPS has no float64.")
            tensor.untyped_storage().on_device = True
        return result

    def _pinned(self, tensor):
        if _marked(tensor) or self.device.type != "cuda":
            raise DeviceError("Only a tensor on the CPU can be pinned, and only for CUDA.")
        pinned = tensor.clone()
        pinned.untyped_storage().pinned = True
        return pinned

    def _attribute(self, func, tensor):
        value, name = func(tensor), getattr(func.__self__, "__name__", "")
        if name in ("shape", "dtype", "ndim") or not _marked(tensor):
            return value
        own = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return own[name] if name in own else self._placed(value)

    def _cross(self, source, non_blocking):
        """A copy waits for all earlier work, unless the device fetches it from pinned memory."""
        if not (non_blocking and _marked(source, "pinned")):
            self._wait()

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args, kwargs = (name,), {"non_blocking": kwargs.get("non_blocking", False)}
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = _marked(tensor) if device is None else self._is_device(device)
        if args and isinstance(args[0], Tensor):
            there = _marked(args[0])
        if crosses := there != _marked(tensor):
            self._cross(tensor, non_blocking)
        options = {"copy": copy or crosses, "memory_format": layout or torch.preserve_format}
        result = tensor.to("cpu" if there else device, dtype, **options)
        return self._placed(result) if there else result

    def _make(self, func, args, kwargs):
        name, device = func.__name__, kwargs.get("device")
        model = args[0] if args and isinstance(args[0], Tensor) else None
        there = model is not None and _marked(model) if device is None else self._is_device(device)
        if name in ("tensor", "as_tensor") and model is not None:
            target, dtype = self.device if there else "cpu", kwargs.get("dtype")
            return self._move("to", model, target, dtype, copy=name == "tensor")
        if name.endswith("tensor") and (there or any(map(_marked, _tensors(args)))):
            self._wait()
        if not there:
            return func(*args, **kwargs)
        self._draw(kwargs)
        result = func(*args, **kwargs | {"device": "cpu"})
        return self._placed(result.clone() if name == "as_tensor" else result)

    def _draw(self, kwargs):
        if kwargs.get("generator") is not None:
            raise DeviceError("A generator of the CPU cannot draw on the device.")

    def _together(self, name, tensors, *, strict=False):
        """A single number may stay on the CPU."""
        if len({_marked(t) for t in tensors if t.ndim or strict or _marked(t)}) > 1:
            raise DeviceError(f"{name} was given tensors on {self.device} and on the CPU.")

    def _index(self, tensor, index, value=None):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if getattr(part, "ndim", isinstance(part, list))]
        there = [part for part in parts if isinstance(part, Tensor) and _marked(part)]
        if not _marked(tensor) and any(part.ndim for part in there):
            raise DeviceError(f"A tensor on the CPU was indexed by one on {self.device}.")
        if isinstance(value, Tensor) and _marked(value) != _marked(tensor):
            if arrays:
                self._together("index_put_", [tensor, value])
            if value.ndim or _marked(value):
                self._wait()
        read = [part for part in there if part.dtype == torch.bool or not part.ndim]
        if read or len(arrays) > len(there):
            self._wait()

    def _compute(self, name, tensors, args, kwargs):
        if name in ("numpy", "__array__"):
            raise DeviceError(f"numpy cannot read a tensor on {self.device}.")
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place and not _marked(tensors[0]):
            raise DeviceError(f"{name} cannot write from {self.device} to the CPU.")
        self._draw(kwargs)
        self._together(name, tensors, strict=name in _STRICT)
        counted = len(tensors) == 2 or len(args) == 1
        if (
            name in _WAITING
            or (name == "where" and len(args) == 1)
            or (name == "one_hot" and len(args) == 1 and not kwargs)
            or (name == "repeat_interleave" and counted and "output_size" not in kwargs)
        ):
            self._wait()


def _install(patch, rules):
    """Make torch find the device."""
    if rules.device.type == "mps":
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        answers = {"recommended_max_memory": _MEMORY, "empty_cache": None}
        answers |= {"current_allocated_memory": 0, "driver_allocated_memory": 0}
    else:
        answers = {
            "device_count": 1,
            "get_device_capability": (8, 0),
            "get_device_properties": SimpleNamespace(total_memory=_MEMORY),
            "mem_get_info": (_MEMORY, _MEMORY),
            "memory_allocated": 0,
            "memory_reserved": 0,
            "empty_cache": None,
        }
    module = getattr(torch, rules.device.type)
    for name, answer in answers.items():
        patch.setattr(module, name, lambda *_, answer=answer, **__: answer)
    patch.setattr(module, "synchronize", lambda *_: rules._wait())

    autocast, group = torch.autocast.__init__, torch._C._group_tensors_by_device_and_dtype

    def on_the_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    def grouped(lists, *args):
        """The optimiser and the clipping ask this where their tensors are."""
        return {(own[0][0][0].device, key[1]): own for key, own in group(lists, *args).items()}

    patch.setattr(torch.autocast, "__init__", on_the_cpu)
    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)

    start = threading.Thread.start

    def start_under_the_rules(thread):
        run = thread.run

        def ruled():
            with rules:
                run()

        thread.run = ruled
        start(thread)

    patch.setattr(threading.Thread, "start", start_under_the_rules)


@contextmanager
def pretend(kind):
    """Gives the `device`, its `waits` and its `calls`."""
    rules = _Rules(kind)
    with pytest.MonkeyPatch.context() as patch, rules:
        _install(patch, rules)
        try:
            yield rules
        finally:
            release_backbone()
