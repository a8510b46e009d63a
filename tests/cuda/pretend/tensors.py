"""Tensors that say they are on a GPU, and the rules that torch has for those."""

import ctypes
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from tests.cuda.pretend.card import current

aten = torch.ops.aten
DEVICE, _META = torch.device("cuda", 0), torch.device("meta")
_FUSED = {"rms_norm", "scaled_dot_product_attention"}  # whose parts would ask a real driver
_ALLOCATING = {"empty_like", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "equal"}
_layouts = {}  # of each call's result, on cards that keep shapes alone
_library = torch.library.Library("aten", "IMPL")


class DeviceTensor(torch.Tensor):
    """A tensor on the card. `inner` has its values, or only its shape."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, is_view=False):
        if not is_view:
            current().hold(inner)
        self = cls._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            None,
            inner.dtype,
            device=DEVICE,
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    @property
    def T(self):  # noqa: N802
        return self.as_strided(self.shape[::-1], self.stride()[::-1])

    def float(self):
        return self if self.dtype == torch.float32 else super().float()

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _direct_view(name):
    """A common view, spared the dispatcher, which here takes twenty times as long as torch's."""
    method = getattr(torch.Tensor, name)

    def view(self, *args, **kwargs):
        in_its_mode = self.is_inference() == torch.is_inference_mode_enabled()
        if self.requires_grad or not in_its_mode or (name == "__getitem__" and _gathers(*args)):
            return method(self, *args, **kwargs)
        return DeviceTensor(method(self.inner, *args, **kwargs), is_view=True)

    return view


def _gathers(index):
    parts = index if type(index) is tuple else (index,)
    return not all(part is None or type(part) in (int, slice) for part in parts)


for _name in ("as_strided", "view", "__getitem__"):
    setattr(DeviceTensor, _name, _direct_view(_name))


def unwrapped(value):
    return value.inner if isinstance(value, DeviceTensor) else value


def on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _mapped(change, value):
    """As torch's `tree_map`, whose generality would take a quarter of a shapes-only run."""
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(change, each) for each in value])
    if isinstance(value, dict):
        return {name: _mapped(change, each) for name, each in value.items()}
    return change(value)


def _leaves(value):
    if not isinstance(value, (list, tuple)):
        return [value]
    leaves = []
    for each in value:
        leaves += each if isinstance(each, (list, tuple)) else (each,)
    return leaves


def _poisoned(inner):
    """New memory holds what does the most harm."""
    if inner.is_meta:
        return inner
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
        if card.computes:
            to.copy_(values)
        if card.computes and not waits:
            buffer = values.flatten().view(torch.uint8).numpy()
            card.stream.start_copy(partial(_check_unchanged, buffer, buffer.tobytes()))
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
    if buffer.tobytes() != sent:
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
    operands = _leaves((*args, *kwargs.values()))
    _heed_the_host(name, operands, args, kwargs)
    if not (card.computes or views or reshapes or writes or name in _ALLOCATING):
        key, shape = _signature(operation, name, operands, args, kwargs)
        if key in _layouts and card.tape is None:
            card.launch(name, None)
            return DeviceTensor(_blank(key, shape))
    inner_args, inner_kwargs = _mapped(unwrapped, args), _mapped(unwrapped, kwargs)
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
        if (inference := args[0].is_inference()) == torch.is_inference_mode_enabled():
            return _wrapped(run(), is_view=True)
        with torch.inference_mode(inference):
            return _wrapped(run(), is_view=True)
    if reshapes:  # the wrapper must take the new shape too
        run()
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    if name in _ALLOCATING:
        return DeviceTensor(_poisoned(run()))
    if writes:
        card.launch(name, run)
        return kwargs.get("out", args[0])
    if not card.computes:
        return _computed(name, lambda: _shaped(run, key, shape))
    return _computed(name, run)


def _signature(operation, name, operands, args, kwargs):
    """What decides a result's layout, and its shape, if that is as plain as one vector's.

    The sampler's vectors grow at every step, so their length must not be part of the key.
    """
    shape, tensors = None, [each for each in operands if isinstance(each, torch.Tensor)]
    if name == "repeat_interleave" and kwargs.get("output_size") and len(tensors) == 1:
        return (operation, tensors[0].dtype), (kwargs["output_size"],)
    if name == "index" and len(args[1]) == args[0].dim() and len(tensors) == len(operands):
        vectors = args[1]
    elif name == "index_select" and args[0].dim() == 1:
        vectors = args[2:]
    else:
        vectors = tensors if _is_pointwise(operation) else ()
    if len(shapes := {each.shape for each in vectors}) == 1 and len(shape := shapes.pop()) == 1:
        kinds = [x.dtype if isinstance(x, torch.Tensor) else type(x) for x in operands]
        return (operation, *kinds, kwargs.get("dtype")), shape
    layouts = [
        (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else (type(x), x)
        for x in operands
    ]
    lengths = [len(each) for each in args if isinstance(each, (list, tuple))]
    return (operation, *layouts, *lengths, *kwargs), None


@cache
def _is_pointwise(operation):
    return torch.Tag.pointwise in operation.tags


def _blank(key, vector_shape):
    shape, strides, dtype = _layouts[key]
    if vector_shape:
        shape, strides = vector_shape, (1,)
    return torch.empty_strided(shape, strides, dtype=dtype, device=_META)


def _shaped(run, key, vector_shape):
    """A result with no values. torch works shapes out slowly, and every layer has the same."""
    if key not in _layouts:
        if not isinstance(result := run(), torch.Tensor) or not result.is_meta:
            return result
        _layouts[key] = result.shape, result.stride(), result.dtype
    return _blank(key, vector_shape)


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


def _wrapped(result, is_view=False):
    return _mapped(lambda each: DeviceTensor(each, is_view) if on_host(each) else each, result)


def _heed_the_host(name, operands, args, kwargs):
    """Refuse operands from the host, or count the transfers that torch makes unasked."""
    card, operands = current(), [*filter(on_host, operands)]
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
