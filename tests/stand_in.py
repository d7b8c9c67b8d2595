"""A PyTorch device that computes on the CPU under a GPU's rules, so that the GPU's branches run anywhere.

Its tensors cannot be mixed with the CPU's or read by numpy, autocast lowers its products, and it counts operations,
waits and lowered products. It says nothing of CUDA's own kernels, streams or speed. Installing it changes the whole
process.
"""

from collections import Counter

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
counts = Counter()  # "operations", "waits", "lowered" products, and operations that make "float64"
aten = torch.ops.aten

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # these accept the CPU's indices
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount}
_libraries = []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = (held.shape, held.stride(), held.storage_offset())
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=f"{NAME}:0")
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def __tensor_flatten__(self):  # with which Module.to swaps whole parameters
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))


def _tensors(values):
    """Among an operation's arguments, with its generators. PyTorch's own walk would take most of the tests' time."""
    for one in values:
        if isinstance(one, list | tuple):
            yield from _tensors(one)
        elif isinstance(one, torch.Tensor | torch.Generator):
            yield one


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, one) for one in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _held(tensor):
    return tensor.held if isinstance(tensor, OnDevice) else tensor


def _run(operation, *args, **kwargs):
    _check(operation, args, kwargs)
    leaves = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    given = {id(one.held): one for one in _tensors((*args, *kwargs.values())) if isinstance(one, OnDevice)}
    result = operation(*_mapped(_held, args), **{name: _mapped(_held, one) for name, one in kwargs.items()})
    counts["float64"] += not leaves and getattr(result, "dtype", None) == torch.float64
    if leaves or (operation is aten.copy_.default and args[0].is_cpu):
        counts["waits"] += 1
        return result.clone() if id(result) in given else result

    def wrapped(one):
        if not operation._schema.is_mutable or id(one) not in given:
            return OnDevice(one)
        if (changed := given[id(one)]).shape != one.shape or changed.stride() != one.stride():
            changed.data = OnDevice(one)
        return changed

    return _mapped(wrapped, result)


def _check(operation, args, kwargs):
    packet, checked = operation.overloadpacket, (*args, *kwargs.values())
    waits = packet in _SIZED_BY_VALUES or torch.Tag.data_dependent_output in operation.tags
    if packet in _INDEXING:
        checked = (args[0], args[2:])
        waits = any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    if packet is aten.copy_:
        checked = ()
        waits = args[1].is_cpu and not (args[2:] and args[2])  # unless it is non_blocking
    for one in _tensors(checked):
        if isinstance(one, torch.Generator) or (one.is_cpu and one.dim()):
            raise RuntimeError(f"{operation} was given both the CPU's and the device's arguments")
    counts.update(waits=int(waits), operations=int(not operation.is_view and "empty" not in str(packet)))


def _lowered(operation):
    def call(*args, **kwargs):
        counts["lowered"] += 1
        dtype = torch.get_autocast_dtype(NAME)
        with torch.autocast(NAME, enabled=False):
            args = _mapped(lambda one: one.to(dtype) if one.is_floating_point() else one, args)
            return operation(*args, **kwargs)

    return call


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def set_device(self, device):
        assert device == torch.device(NAME, 0)


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    _libraries[:] = operations, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    rest.fallback(_run, "PrivateUse1")
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    operations.impl("copy_", lambda *args: _run(aten.copy_.default, *args), "PrivateUse1")
    for name in ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "scaled_dot_product_attention"):
        operations.impl(name, _lowered(getattr(aten, name).default), "AutocastPrivateUse1")
    torch.Tensor.pin_memory = torch.Tensor.clone
    return torch.device(NAME, 0)
