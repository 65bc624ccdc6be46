"""A simulated GPU, `sim`. It computes real values on the CPU, and keeps CUDA's rules.

    python -m tests.gpu.simulated cuda pytest -m gpu
    python -m tests.gpu.simulated mps dpkfc dataset=digits device=mps

It is a PrivateUse1 backend, which needs Linux and g++, and is compiled once. It poses as `cuda`, or
as Apple's `mps`, which has no float64: dpkfc's modules are rewritten as they are imported, so that
their branches for that device run on this one. A child process has no such device.

As CUDA does, it raises on a CPU tensor or generator among its own, on an integer matrix product,
and on an operation without a CUDA kernel. It has a generator of its own. An index out of range
ends it for good, as a device-side assert does.

Autocast is approximate. It does not model speed, memory, TF32, atomics, streams, NCCL or cuDNN.
Attention is fused only in bfloat16, without a mask or dropout. It cannot run an LSTM, a GRU
or a sparse tensor.
"""

import contextlib
import ctypes
import hashlib
import importlib
import importlib.machinery
import os
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp").read_text()

_LOWER = "linear matmul mm bmm addmm baddbmm mv einsum conv1d conv2d conv3d prelu"
_LOWER += " scaled_dot_product_attention"
_FLOAT = "layer_norm group_norm softmax.int log_softmax.int nll_loss mse_loss exp log rsqrt"
_FLOAT += " softplus"
_kept = types.SimpleNamespace(library=None, casts=None)
FREE_BYTES = 2**34  # what mem_get_info says; 0 keeps dpkfc's data on the host


def install(kind):
    """Register the device as a `cuda` or an `mps` one. Call it before dpkfc is imported."""
    _kept.library = ctypes.CDLL(str(_compiled()))
    torch.utils.rename_privateuse1_backend("sim")
    _kept.library.install(kind == "cuda")
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: generator.manual_seed(seed),
        set_sync_debug_mode=lambda mode: _kept.library.refuse_waits(mode == "error"),
        set_device=lambda index: None,
        synchronize=lambda device=None: None,
        device=lambda index: contextlib.nullcontext(),
        get_device_name=lambda device=None: "simulated",
        mem_get_info=lambda device=None: (FREE_BYTES, FREE_BYTES),
        reset_peak_memory_stats=lambda device=None: None,
        memory_reserved=lambda device=None: 0,
        memory_allocated=lambda device=None: 0,
        max_memory_allocated=lambda device=None: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        _utils=types.SimpleNamespace(_get_device_index=lambda *a, **k: 0),
    )
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend()
    module.default_generators = (generator := torch.Generator("sim"),)
    _kept.library.draw_from(ctypes.c_void_p(generator._cdata))
    torch.accelerator.empty_cache = lambda: None  # it has no caching allocator
    # Or `to()` makes new parameters, which unties shared ones. On a real GPU it does not.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.compile = lambda function, **_: function  # Inductor has no backend for it
    _register_autocast()
    if kind == "cuda":
        _register_fused_kernels()
    _rewrite_imports(kind)


def _compiled():
    home = Path(torch.__file__).parent
    digest = hashlib.sha256((SOURCE + torch.__version__).encode()).hexdigest()[:12]
    target = Path(tempfile.gettempdir()) / f"simulated_device-{digest}.so"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o", partial]
        links = [f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, *links], input=SOURCE, text=True, check=True)
        partial.replace(target)
    return target


def _register_autocast():
    from torch.utils._pytree import tree_map_only

    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    _kept.casts = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
    for name in f"{_LOWER} {_FLOAT}".split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")

        def kernel(*args, op=op, name=name, **kwargs):
            dtype = torch.get_autocast_dtype("sim") if name in _LOWER.split() else torch.float32

            def cast(x):
                is_cast = x.is_floating_point() and not x.is_cpu and x.dtype != torch.float64
                return x.to(dtype) if is_cast else x

            with torch._C._ExcludeDispatchKeyGuard(key):
                args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
                return op(*args, **kwargs)

        _kept.casts.impl(name, kernel)


def _register_fused_kernels():
    """Stand in for those of CUDA's kernels that decide how much memory a step moves."""
    aten, _kept.kernels = torch.ops.aten, torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm"):
        _kept.kernels.impl(
            f"{name}.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "PrivateUse1"
        )

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        is_plain = q.ndim == 4 and q.shape[:2] == k.shape[:2] and k.shape == v.shape
        if attn_mask is not None or dropout_p or not is_plain or q.dtype != torch.bfloat16:
            whole = q, k, v, attn_mask, dropout_p, is_causal
            return aten.scaled_dot_product_attention.default.decompose(*whole, **options)
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, v, 0.0, is_causal, scale=options.get("scale"))[0]

    _kept.kernels.impl("scaled_dot_product_attention", attention, "AutogradPrivateUse1")


def _rewrite_imports(kind):
    loader = importlib.machinery.SourceFileLoader
    original = loader.get_code

    def get_code(self, name):
        if name.partition(".")[0] == "dpkfc" and kind in (text := self.get_source(name)):
            text = text.replace(f"torch.{kind}.", "torch.sim.")
            text = re.sub(rf'(type [!=]= |torch\.device\()"{kind}"', r'\1"sim"', text)
            return compile(text, self.path, "exec", dont_inherit=True)
        return original(self, name)

    loader.get_code = get_code


if __name__ == "__main__":
    kind, program, *arguments = sys.argv[1:]
    install(kind)
    main = importlib.import_module({"pytest": "pytest", "dpkfc": "dpkfc.cli"}[program]).main
    sys.exit(main(arguments))
