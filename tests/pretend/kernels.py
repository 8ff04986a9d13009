"""Runs the device's operations with the CPU's kernels, under CUDA's rules."""

import functools
from contextlib import contextmanager, nullcontext

import torch

from tests.pretend import memory
from tests.pretend.memory import CPU_KERNEL, adopt, host_view, is_on_device
from tests.pretend.settings import CPU, NAME

aten = torch.ops.aten
generator = torch.Generator()

_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)  # Their indices may be on the CPU.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2)

# The part of CUDA's autocast that the tests' models meet.
_IN_LOW_PRECISION = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "scaled_dot_product_attention")
_IN_FLOAT32 = ("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "cross_entropy_loss", "mse_loss")


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def _run(operation, *args, **kwargs):
    if operation.is_view or operation.overloadpacket is aten.set_:  # They touch no data.
        return _share_memory(operation, args, kwargs)
    views = {}  # each device tensor, by the id of its view

    def on_host(tensor):
        if is_on_device(tensor):
            view = host_view(tensor)
            views[id(view)] = tensor, view
            return view
        if tensor.ndim and operation.overloadpacket not in _INDEXING:
            raise mix_up(operation)
        return tensor

    host_args, host_kwargs = map_tensors(on_host, (args, kwargs))
    host_args = _numbers_as_tensors(operation, host_args)
    if "device" in kwargs:
        host_kwargs["device"] = CPU
    _check_rules(operation, args, kwargs)
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    with _own_generator() if is_random else nullcontext():
        result = operation(*host_args, **host_kwargs)

    for tensor, view in views.values():
        if (view.shape, view.stride()) != (tensor.shape, tensor.stride()):  # It was resized.
            memory.point_at(tensor, view)
    return map_tensors(lambda made: views[id(made)][0] if id(made) in views else adopt(made), result)


def _numbers_as_tensors(operation, args):
    """The 2 of `x % 2` arrives as a number, but only some operations take it back as one."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return args
    converted = list(args)
    for position, (value, declared) in enumerate(zip(args, operation._schema.arguments, strict=False)):
        if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType):
            other = next(each for each in args if isinstance(each, torch.Tensor))
            converted[position] = torch.tensor(value, dtype=torch.result_type(other, value))
    return converted


def mix_up(operation):
    return RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME}:0 and cpu")


def _check_rules(operation, args, kwargs):
    """Refuses what CUDA refuses, and notes where it would make the host wait."""
    packet = operation.overloadpacket
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if operation._schema.is_mutable:
        targets = [kwargs["out"]] if "out" in kwargs else args[:1]
        if any(isinstance(target, torch.Tensor) and target.is_cpu for target in targets):
            raise mix_up(operation)
    if packet in _INDEXING:
        if args[0].is_cpu:
            raise mix_up(operation)
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or (index.is_cpu and index.ndim) for index in indices):
            memory.wait("indexing by a mask or by a CPU tensor")
    elif packet in _WAITING or _WAITING_TAGS.intersection(operation.tags):
        memory.wait(packet.__name__)


def _share_memory(operation, args, kwargs):
    if operation is aten.set_.default:
        memory.point_at(args[0], torch.empty(0, dtype=args[0].dtype))
        return args[0]
    return operation.redispatch(CPU_KERNEL, *args, **kwargs)


@contextmanager
def _own_generator():
    """Has the CPU's kernels draw from the device's generator, and leaves the host's as it is."""
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)


def _to_copy(tensor, *, device=None, non_blocking=False, pin_memory=None, **options):
    source = host_view(tensor) if is_on_device(tensor) else tensor
    target = torch.empty_like(source, **options)
    if (device or tensor.device).type == NAME:
        target = adopt(target)
    elif non_blocking:
        memory.pin_in_place(target)
    return memory.copy(target, tensor, non_blocking)


def _autocast(operation, dtype, *args, **kwargs):
    def cast(tensor):
        if is_on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
            return tensor.to(dtype or torch.get_autocast_dtype(NAME))
        return tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operation(*map_tensors(cast, args), **map_tensors(cast, kwargs))


@functools.cache
def _operation(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _run_by_name(name, /, *args, **kwargs):
    return _run(_operation(name), *args, **kwargs)


def _taken_whole():
    """Returns the operations for which torch has a general kernel, which it would prefer to the fallback."""
    kernels_for = torch._C._dispatch_get_registrations_for_dispatch_key
    structured = set(kernels_for("CompositeExplicitAutogradNonFunctional")) & set(kernels_for("CPU"))
    names = [name.removeprefix("aten::") for name in structured if name.startswith("aten::")]
    return [*names, "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"]


def install():
    """Returns the libraries, whose kernels last as long as they do."""
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(_run, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library = torch.library.Library("aten", "IMPL")
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":  # So Module.to keeps its parameters, and tied ones stay tied.
        library.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)
    library.impl("copy_", memory.copy, "PrivateUse1")
    for name in _taken_whole():
        library.impl(name, functools.partial(_run_by_name, name), "PrivateUse1")
    for names, dtype in (_IN_LOW_PRECISION, None), (_IN_FLOAT32, torch.float32):
        for name in names:
            library.impl(name, functools.partial(_autocast, _operation(name), dtype), "AutocastPrivateUse1")
    return fallbacks, library
