"""Tensors that say they are on a GPU, and the rules that torch has for those."""

import ctypes
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from tests.cuda.pretend.card import current

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
_FUSED = {"rms_norm", "scaled_dot_product_attention"}  # whose parts would ask a real driver
_ALLOCATING = {"empty_like", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "equal"}
_layouts = {}  # of each call's result, on cards that keep shapes alone
_library = torch.library.Library("aten", "IMPL")


class DeviceTensor(torch.Tensor):
    """A tensor on the card. `inner` has its values, or only its shape."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        current().hold(inner)
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def unwrapped(value):
    return value.inner if isinstance(value, DeviceTensor) else value


def on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _mapped(change, value):
    """As torch's `tree_map`, whose generality would take a quarter of a shapes-only run."""
    if isinstance(value, dict):
        return {name: _mapped(change, each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(change, each) for each in value])
    return change(value)


def _leaves(value):
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, (list, tuple)):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def _poisoned(inner):
    """New memory holds what does the most harm."""
    if inner.is_floating_point():
        return inner.fill_(torch.nan)
    return inner.fill_(1 if inner.dtype == torch.bool else torch.iinfo(inner.dtype).max // 2)


def _allocate(make):
    def allocate(*sizes, dtype=None, **_):
        current().check_alive()
        return DeviceTensor(_poisoned(make(*sizes, dtype=dtype, device=current().inner_device)))

    return allocate


def _arange(*ends, dtype=None, **_):
    device = current().inner_device
    return _computed("arange", lambda: torch.arange(*ends, dtype=dtype, device=device))


def _copy(target, source, non_blocking=False):
    card, to, values = current(), unwrapped(target), unwrapped(source)
    host = target if on_host(target) else source
    waits = not (non_blocking and getattr(host.untyped_storage(), "pinned", False))
    if on_host(target):
        card.transfer("read-backs")
        if card.computes:
            sent = values.clone()
        else:  # whole numbers are finite scores and tokens, and ones pass the start-up check
            sent = torch.randint(1, 2 if waits else card.tokens, to.shape)
        _poisoned(to)
        card.stream.start_copy(partial(_arrive, to, sent))
    elif on_host(source):
        card.transfer("uploads", *["blocking uploads"] * waits)
        to.copy_(values)
        if not waits:
            card.stream.start_copy(partial(_check_unchanged, values, values.clone()))
    else:
        card.launch("copy_", lambda: to.copy_(values))
        return target
    if waits:
        card.stream.wait()
    return target


@torch.inference_mode()
def _arrive(target, values):
    target.copy_(values)


def _check_unchanged(buffer, sent):
    if not torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (buffer, sent))):
        pytest.fail("the host rewrote a buffer that the device had yet to read")


@cache
def _traits(operation):
    """An operation's name, and whether it is made of others, gives a view, reshapes or writes."""
    name, implicit = operation.overloadpacket.__name__, torch.DispatchKey.CompositeImplicitAutograd
    composite = name not in _FUSED and operation.has_kernel_for_dispatch_key(implicit)
    reshapes = torch.Tag.inplace_view in operation.tags
    views = operation.is_view or name == "_unsafe_view"
    return name, composite, views, reshapes, operation._schema.is_mutable


def _dispatch(operation, args, kwargs):
    card, (name, composite, views, reshapes, writes) = current(), _traits(operation)
    if operation is aten.copy_.default:
        return _copy(*args, **kwargs)
    if operation is aten._to_copy.default:
        place = {"dtype": kwargs.get("dtype"), "device": kwargs.get("device")}
        return _copy(torch.empty_like(args[0], **place), args[0])
    if operation is aten._local_scalar_dense.default:
        return args[0].cpu().item()
    if composite and (parts := operation.decompose(*args, **kwargs)) is not NotImplemented:
        return parts
    _heed_the_host(name, args, kwargs)
    inner_args, inner_kwargs = _mapped(unwrapped, (args, kwargs))
    if (device := kwargs.get("device")) and device.type == "cpu":
        return operation(*inner_args, **inner_kwargs)
    if device:
        inner_kwargs["device"] = torch.device(card.inner_device)

    def run():
        if operation is aten.mm.dtype:  # which only GPUs have
            left, right, dtype = inner_args
            return left.to(dtype) @ right.to(dtype) if card.computes else (left @ right).to(dtype)
        return operation(*inner_args, **inner_kwargs)

    if views:
        with torch.inference_mode(args[0].is_inference()):
            return _wrapped(run())
    if reshapes:  # the wrapper must take the new shape too
        run()
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    if name in _ALLOCATING:
        return DeviceTensor(_poisoned(run()))
    if writes:
        card.launch(name, run)
        return kwargs.get("out", args[0])
    if not card.computes:
        return _computed(name, lambda: _shaped(run, operation, inner_args, inner_kwargs))
    return _computed(name, run)


def _layout(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return value


def _shaped(run, *call):
    """A result with no values. torch works shapes out slowly, and every layer has the same."""
    if (key := repr(_mapped(_layout, call))) not in _layouts:
        if not isinstance(result := run(), torch.Tensor):
            return result
        _layouts[key] = _layout(result)
    shape, strides, dtype = _layouts[key]
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _computed(name, run):
    """The result of a launch. A capture only allocates it, and each replay fills it."""
    card, result = current(), run()
    outputs = [each for each in _leaves(result) if isinstance(each, torch.Tensor)]

    def again():
        for output, values in zip(outputs, _leaves(run()), strict=True):
            output.copy_(values)

    card.launch(name, (lambda: None) if card.tape is None else again)
    for output in outputs if card.tape is not None else ():
        _poisoned(output)
    return _wrapped(result)


def _wrapped(result):
    return _mapped(lambda each: DeviceTensor(each) if on_host(each) else each, result)


def _heed_the_host(name, args, kwargs):
    """Refuse operands from the host, or count the transfers that torch makes unasked."""
    card, operands = current(), [*filter(on_host, _leaves((args, kwargs)))]
    if name in _INDEXING:  # it uploads indices, and a single value to put
        indices = [index for index in args[1] if index is not None]
        sent = [x for x in operands if not x.dim() or any(x is index for index in indices)]
        for _ in sent:
            card.transfer("uploads", "blocking uploads")
        operands = [x for x in operands if not any(x is each for each in sent)]
        if any(index.dtype == torch.bool for index in indices):
            card.transfer("read-backs")
    if any(operand.dim() for operand in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name in _SIZED_BY_VALUES or (
        name == "repeat_interleave" and kwargs.get("output_size") is None
    ):
        card.transfer("read-backs")


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.CUDA


_guard = _Guard()


def _register_guard():
    """torch takes a guard in Python for its spare device type alone, so move it to CUDA's slot."""
    torch._C._acc.register_python_privateuseone_device_guard(_guard)
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    cuda, spare = (int(getattr(torch._C._autograd.DeviceType, x)) for x in ("CUDA", "PrivateUse1"))
    symbol = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * (spare + 1)).in_dll(library, symbol)
    guards[cuda], guards[spare] = guards[spare], None


def install():
    _register_guard()
    _library.impl("empty.memory_format", _allocate(torch.empty), "CUDA")
    _library.impl("empty_strided", _allocate(torch.empty_strided), "CUDA")
    _library.impl("copy_", _copy, "CUDA")
    for overload in ("arange", "arange.start", "arange.start_step"):
        _library.impl(overload, _arange, "CUDA")
    # A parameter cannot change its class in place.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
