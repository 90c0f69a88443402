"""The only module that imports Triton's private names. Check it first when a new Triton is released."""

import inspect
import math
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.backends.nvidia import driver
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import shared_memory_descriptor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.runtime import interpreter
from triton.runtime.build import compile_module_from_src
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import DependenciesFinder, JITFunction, create_function_from_signature

from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Launch, Plan

VERSION = ".".join(triton.__version__.split(".")[:2])
# Both kinds of shortcut could go wrong silently, so each is taken only on versions where its tests have passed.
# Those of DIRECT_LAUNCH need a GPU.
DIRECT_LAUNCH = VERSION in ("3.6",)
INTERPRETER_SHORTCUTS = VERSION in ("3.6", "3.7", "3.8", "3.9")

# Interpreting patches triton.language for the whole process, so nothing may compile meanwhile.
LANGUAGE_LOCK = threading.RLock()

TensorHandle, InterpretedFunction = interpreter.TensorHandle, interpreter.InterpretedFunction
builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
patch_language, to_interpreter_value = interpreter._patch_lang, interpreter._implicit_cvt
numpy_dtype_of, unwrap_constexpr = interpreter._get_np_dtype, triton.language.core._unwrap_if_constexpr
# What `create_masked_load` takes after `other`: cache hints, whose number varies, and `is_volatile`.
LOAD_OPTIONS = (None,) * (len(inspect.signature(builder.create_masked_load).parameters) - 3)

# Gluon is experimental, and has renamed these.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret_shared = getattr(shared_memory_descriptor, "reinterpret", None) or shared_memory_descriptor._reinterpret

MAX_STATIC_SHARED = 48 * 1024
_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32", "fp64": "float64"}

_binders: dict[int, tuple[JITFunction, Callable[..., Any]]] = {}
_kernels: dict[tuple[Any, ...], Any] = {}


def compile_launch(launch: Launch, capability: int, device: int | None = None) -> tuple[Any, tuple[Any, ...]]:
    """Triton's CompiledKernel, and the value of each of the kernel's parameters. This needs no GPU and no torch.

    A CompiledKernel loads itself on the current device when first started, so each `device` gets its own.
    """
    kernel = launch.kernel
    if id(kernel) not in _binders:  # by id, since hashing a kernel reads triton.language
        _binders[id(kernel)] = (
            kernel,
            create_function_from_signature(kernel.signature, kernel.params, _backend(capability)),
        )
    values, specialisation, options = _binders[id(kernel)][1](*launch.arguments, **launch.constants)
    key = id(kernel), capability, device, launch.cluster, launch.extra_shared, *specialisation, *options.items()
    if (compiled := _kernels.get(key)) is None:
        compiled = _kernels[key] = _compile(launch, capability, values, specialisation, options)
    return compiled, tuple(values.values())


def starter(compiled: Any, grid: tuple[int, ...], bind: Callable[[Any], tuple[Any, ...]]) -> Callable[..., None]:
    """A function `(addresses, stream, ...)` that starts the kernel on the parameter values `bind(addresses)`."""
    launcher = compiled.run  # this loads the module, which sets `function`
    if not DIRECT_LAUNCH or launcher.global_scratch_size or launcher.profile_scratch_size:
        public = compiled[grid]
        return lambda addresses, stream, _=None: public(*bind(addresses), stream=stream)
    # Straight to the launcher's C function, without scratch memory or hooks.
    start, flags = launcher.launch, (launcher.launch_cooperative_grid, launcher.launch_pdl)
    (x, y, z), fixed = grid, (compiled.function, *flags, None, None, compiled.packed_metadata, None, None, None)
    return lambda addresses, stream, _=None: start(*(x, y, z, stream) + fixed + bind(addresses))


class TensorMap(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`. Axes go from the innermost, whose stride is left out."""

    base: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    rank: int
    type: int
    swizzle: int
    fill: int


class Bound(NamedTuple):
    """A launch as the driver takes it. `grid` counts CTAs. A parameter comes with its size, and a float as bits."""

    compiled: Any
    grid: tuple[int, ...]
    parameters: tuple[tuple[Buffer | TensorMap | int, int], ...]


def bind_launch(launch: Launch, plan: Plan) -> Bound:
    """For starting a kernel without Triton's launcher. Scratch memory that the kernel asks for is added to the plan."""
    compiled, values = compile_launch(launch, plan.target)
    metadata, (clusters, *rest) = compiled.metadata, launch.grid
    grid, maps = (clusters * metadata.num_ctas, *rest), iter(getattr(metadata, "tensordesc_meta", None) or ())
    parameters = list(_parameters(tuple(compiled.src.signature.values()), values, maps))
    for size in (metadata.global_scratch_size, metadata.profile_scratch_size):
        parameters.append(plan.empty([math.prod(grid) * size], "uint8") if size else 0)
    sizes = _parameter_sizes(compiled.asm["ptx"])
    if len(sizes) != len(parameters):
        raise RuntimeError(
            f"Triton {VERSION} gave {metadata.name} {len(sizes)} parameters, but lowbit expected {len(parameters)}."
        )
    return Bound(compiled, grid, tuple(zip(parameters, sizes)))


def with_static_shared(compiled: Any) -> tuple[bytes, int]:
    """The cubin, assembled again with its shared memory static where that can be, and the dynamic bytes that it needs.

    XLA gives any kernel with dynamic shared memory the smallest L1 cache, which slows `few_rows` by a sixth.
    """
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    dynamic = re.search(r"\.extern \.shared .* global_smem\[\];", ptx)
    if not dynamic or not 0 < metadata.shared <= MAX_STATIC_SHARED or "%dynamic_smem_size" in ptx:
        return compiled.kernel, metadata.shared
    cache, name = get_cache_manager(compiled.hash), f"{metadata.name}.static{metadata.shared}.cubin"
    if (path := cache.get_file(name)) is None:
        ptx, capability = (
            ptx.replace(dynamic[0], f".shared .align 1024 .b8 global_smem[{metadata.shared}];"),
            metadata.target.arch,
        )
        # The cached PTX may be from a process in which torch.compile had switched Triton to a newer ptxas.
        version = nvidia.get_ptx_version_from_options(metadata, capability)
        ptx = re.sub(r"\.version \d+\.\d+", f".version {version // 10}.{version % 10}", ptx)
        path = cache.put(_backend(capability).make_cubin(ptx, {}, metadata, capability), name)
    return Path(path).read_bytes(), 0


def build_c(source: str, name: str, include_dir: str) -> str:
    """Compiles a Python module as Triton compiles its launchers, with `cuda.h` at hand. Gives the cached file."""
    includes = [*driver.include_dirs, include_dir]
    return compile_module_from_src(source, name, include_dirs=includes, libraries=["m"]).__file__


def _parameters(kind: Any, value: Any, maps: Iterator[Any]) -> Iterator[Buffer | TensorMap | int]:
    if isinstance(kind, tuple):
        for each in zip(kind, value):
            yield from _parameters(*each, maps)
    elif kind.startswith("tensordesc"):
        yield from _descriptor_parameters(value, next(maps, None))
    elif kind in _FLOATS:
        yield int.from_bytes(np.array(value, _FLOATS[kind]).tobytes(), "little")
    elif kind != "constexpr":
        yield value if isinstance(value, Buffer) else int(value or 0)


def _descriptor_parameters(descriptor: Any, tma: Any) -> list[Any]:
    if tma is None:  # the card has no TMA, and the kernel takes a pointer and numbers
        return driver.make_tensordesc_arg(descriptor, None)
    if tma["fp4_padded"] or getattr(descriptor, "round_f32_to_tf32", False):
        raise NotImplementedError("Tensor descriptors that pad fp4 or round to tf32 cannot be used from JAX.")
    shape, strides = tuple(descriptor.shape), tuple(descriptor.strides)
    in_bytes = tuple(stride * tma["elem_size"] for stride in strides[-2::-1])
    options = driver.TMA_DTYPE_DEVICE_TO_HOST[tma["elem_type"]], tma["swizzle"], int(descriptor.padding == "nan")
    box = tuple(tma["block_size"][::-1])
    return [TensorMap(descriptor.base, shape[::-1], in_bytes, box, len(shape), *options), *shape, *strides]


def _parameter_sizes(ptx: str) -> list[int]:
    start = ptx.index(".entry ")
    declared = re.findall(r"\.param .*?\.[usbf](\d+) [^\[\n]*(?:\[(\d+)\])?", ptx[start : ptx.index(")", start)])
    return [max(int(bits) // 8, 1) * int(count or 1) for bits, count in declared]


def _backend(capability: int) -> Any:
    return make_backend(GPUTarget("cuda", capability, 32))


def _hash_callee_first(finder: Any, callee: Any, update: Any = DependenciesFinder._update_hash) -> None:
    """Before 3.9, a kernel's key in the disk cache depends on which of its callees were already hashed."""
    _ = callee.cache_key
    update(finder, callee)


def _compile(launch: Launch, capability: int, *bound: Any) -> Any:
    kernel, backend = launch.kernel, _backend(capability)
    constants = {
        "enable_fp_fusion": True,  # the default is to change in a later Triton
        "debug": bool(kernel.debug or triton.knobs.runtime.debug),
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
    }
    with LANGUAGE_LOCK, mock.patch.object(DependenciesFinder, "_update_hash", _hash_callee_first):
        options, *signature = kernel._pack_args(backend, constants | launch.constants, *bound)
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *signature)
        compiled = triton.compile(source, target=backend.target, options=vars(options))
    if launch.extra_shared or launch.cluster > 1:
        # Triton has no option for either. `launch_probe.py` checks that editing the metadata still has this effect.
        shared = compiled.metadata.shared
        shared += -shared % 1024 + launch.extra_shared
        compiled.metadata = compiled.metadata._replace(shared=shared, num_ctas=launch.cluster)
        compiled.packed_metadata = backend.pack_metadata(compiled.metadata)
    return compiled


@tl.core.extern
def has_fp8_conversion(_semantic: Any = None) -> tl.constexpr:
    """In a kernel: whether the GPU that it is compiled for converts E4M3 in hardware, as sm_89 and later do."""
    return tl.constexpr("fp8e4nv" in _semantic.builder.options.supported_fp8_dtypes)
