"""Lists the redirected functions outside `torch.cuda`. This module imports no torch.

The rewrite marks a call by the function's last name. The hooks then find the original and its
stand-in by these paths.
"""

from __future__ import annotations

# Each is replaced outright by our function, since compiled code may call it.
REPLACED = {
    "torch:device": "devices:make_device",
    "torch:get_device": "cuda.moves:get_device",
    "operator:attrgetter": "hooks.attributes:attribute_getter",
    "torch:autocast": "cuda.amp:autocast",
    "torch:is_autocast_enabled": "cuda.amp:is_autocast_enabled",
    "torch:get_autocast_dtype": "cuda.amp:get_autocast_dtype",
    "torch:get_autocast_gpu_dtype": "cuda.amp:get_autocast_dtype",
    "torch:is_autocast_cpu_enabled": "cuda.amp:is_autocast_cpu_enabled",
    "torch:get_autocast_cpu_dtype": "cuda.amp:get_autocast_cpu_dtype",
    "torch.cpu.amp:autocast": "cuda.amp:cpu_autocast",
    "torch.nn.attention:sdpa_kernel": "cuda.attention:sdpa_kernel",
}
# Our function gets the original as its first argument, since torch or the program may wrap that.
WRAPPED = {
    "torch:set_autocast_enabled": "cuda.amp:set_autocast_enabled",
    "torch:autocast.__init__": "cuda.amp:init_autocast",
    "torch.amp:GradScaler.__init__": "cuda.amp:init_scaler",
    "torch.amp:custom_fwd": "cuda.amp:call_custom_fwd_or_bwd",
    "torch.amp:custom_bwd": "cuda.amp:call_custom_fwd_or_bwd",
    "torch:Generator": "cuda.generators:make_generator",
    "torch:Event": "cuda.streams:make_any_event",
    "torch:Stream": "cuda.streams:make_any_stream",
    "torch:get_rng_state": "cuda.generators:get_host_rng_state",
    "torch:manual_seed": "cuda.generators:seed_everything",
    "torch.random:fork_rng": "cuda.generators:fork_rng",
    "torch:set_default_device": "devices:set_default_device",
    "torch:set_default_tensor_type": "cuda.tensor_types:set_default_tensor_type",
    "torch:get_device_module": "cuda.namespace:get_device_module",
    "torch._C._nn:_parse_to": "cuda.moves:parse_to",
    "torch._C:DisableTorchFunction": "hooks.calls:disable_torch_functions",
    "torch.overrides:has_torch_function": "hooks.calls:has_torch_function",
    "torch.overrides:has_torch_function_unary": "hooks.calls:has_torch_function",
    "torch.overrides:has_torch_function_variadic": "hooks.calls:has_torch_function",
    "torch._utils:_get_available_device_type": "cuda.namespace:get_available_device_type",
    "torch._utils:_get_device_module": "cuda.namespace:get_device_module",
    "torch.distributed.device_mesh:init_device_mesh": "cuda.groups:make_mesh",
    "torch.distributed.device_mesh:DeviceMesh": "cuda.groups:make_mesh",
    "importlib:import_module": "cuda.namespace:import_module",
    "operator:methodcaller": "hooks.calls:method_caller",
    "torch.jit:load": "cuda.checkpoints:load_script",
    "torch.export.passes:move_to_device_pass": "cuda.compilers:move_exported_program",
    "safetensors:safe_open": "cuda.safetensors:safe_open",
    "torch.jit:script": "cuda.scripts:script",
    "torch:compile": "cuda.compilers:compile_for_the_vendor",
    "torch.nn:Module.compile": "cuda.compilers:compile_for_the_vendor",
    "torch.utils.cpp_extension:load": "cuda.compilers:build_extension",
    "torch.utils.cpp_extension:load_inline": "cuda.compilers:build_extension",
    "torch.utils.cpp_extension:CUDAExtension": "cuda.compilers:build_extension",
    "torch.nn:DataParallel.__init__": "cuda.parallel:init_data_parallel",
    "torch.nn.parallel:data_parallel": "cuda.parallel:data_parallel",
    "torch.nn.parallel:DistributedDataParallel.__init__": "cuda.groups:init_ddp",
    "torch.nn.parallel:parallel_apply": "cuda.parallel:parallel_apply",
    "torch.backends.cudnn:version": "cuda.versions:cudnn_version",
    "torch.backends.cudnn:is_available": "cuda.versions:is_there",
    "torch.backends.cuda:is_built": "cuda.versions:is_there",
    "torch.backends.cuda:sdp_kernel": "cuda.attention:sdp_kernel",
    "torch.backends.cuda:enable_math_sdp": "cuda.attention:enable_math_sdp",
    "torch.backends.cuda:blas_workspace_size": "cuda.tuning:workspace_size",
    "torch.backends.cuda:cublas_workspace_size": "cuda.tuning:workspace_size",
    "torch.backends.cuda:cublaslt_workspace_size": "cuda.tuning:workspace_size",
    "torch.multiprocessing:spawn": "cuda.groups:launch",
    "torch.multiprocessing:start_processes": "cuda.groups:launch",
    "torch.distributed.distributed_c10d:init_process_group": "cuda.groups:init_process_group",
    "torch.distributed.distributed_c10d:new_group": "cuda.groups:new_group",
    "torch.distributed.distributed_c10d:get_backend": "cuda.groups:get_backend",
    "torch.distributed.distributed_c10d:is_nccl_available": "cuda.groups:is_nccl_available",
    "torch.distributed.distributed_c10d:is_backend_available": "cuda.groups:is_backend_available",
    "torch.distributed.distributed_c10d:barrier": "cuda.groups:barrier",
}
MODULE_OVERRIDES: dict[object, str] = {"safe_open": "safetensors"}  # its own `__module__` varies
_USUAL_ALIASES = ("DDP",)  # one file may define the alias, and others import it from there


def last_names() -> set[str]:
    """Return the unqualified names of the redirected functions. A constructor has its class's."""
    paths = (path.removesuffix(".__init__").replace(":", ".") for path in (*REPLACED, *WRAPPED))
    return {*(path.rpartition(".")[2] for path in paths), *_USUAL_ALIASES}
