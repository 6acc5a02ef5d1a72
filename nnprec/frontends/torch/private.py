"""All that nnprec takes from PyTorch's private and experimental parts.

Any release may move one of them. That must be one clear message, and not a wrong trace.
"""

from pkgutil import resolve_name
from typing import Any

import torch

from nnprec.errors import UserError

_TESTED = "2.13"


def _part(path: str, *attributes: str) -> Any:
    """`path` is as `module:name`. Other files use these attributes of it."""
    try:
        return _with(path, resolve_name(path), *attributes)
    except (ImportError, AttributeError):
        raise _missing(path) from None


def _with(name: str, found: Any, *attributes: str) -> Any:
    for attribute in attributes:
        if not hasattr(found, attribute):
            raise _missing(f"{name}.{attribute}")
    return found


def _missing(name: str) -> UserError:
    cause = f"PyTorch {torch.__version__} has no {name.replace(':', '.')}, which nnprec needs"
    return UserError(cause, hint=f'upgrade nnprec, or run: pip install "torch=={_TESTED}.*"')


# Nested arguments
keystr = _part("torch.utils._pytree:keystr")
tree_flatten = _part("torch.utils._pytree:tree_flatten")
tree_flatten_with_path = _part("torch.utils._pytree:tree_flatten_with_path")
tree_leaves = _part("torch.utils._pytree:tree_leaves")
tree_map_only = _part("torch.utils._pytree:tree_map_only")
tree_unflatten = _part("torch.utils._pytree:tree_unflatten")

# The dispatcher
OpOverload = _part("torch._ops:OpOverload")
TorchDispatchMode = _part("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = _part("torch.utils._python_dispatch:_disable_current_modes")
DispatchKey = _part("torch._C:DispatchKey")
DispatchKeySet = _part("torch._C:DispatchKeySet")
excluding_keys = _part("torch._C:_ExcludeDispatchKeyGuard")
registered_for_key = _part("torch._C:_dispatch_get_registrations_for_dispatch_key")
scoped_library = _part("torch.library:_scoped_library")
autocast_mode = _part("torch.amp.autocast_mode", "_cast")
has_storage = _part("torch._C:_has_storage")
StorageWeakRef = _part("torch.multiprocessing.reductions:StorageWeakRef")

# Tracing
FakeTensor = _part("torch._subclasses:FakeTensor")
FakeTensorMode = _part("torch._subclasses:FakeTensorMode")
is_fake = _part("torch._subclasses.fake_tensor:is_fake")
make_fx = _part("torch.fx.experimental.proxy_tensor:make_fx")
ProxyMode = _part("torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode")
snapshot = _part("torch.fx.experimental.proxy_tensor:extract_val")
would_decompose = _part("torch.fx.experimental.proxy_tensor:autograd_would_have_decomposed")
python_dispatcher = _part("torch._dispatch.python:enable_python_dispatcher")
without_python_dispatcher = _part("torch._dispatch.python:no_python_dispatcher")
without_dispatch = _part("torch.utils._mode_utils:no_dispatch")
as_if_exporting = _part("torch._export.utils:_compiling_state_context")
without_backends = _part("torch.export._trace:_ignore_backend_decomps")
get_proxy_mode = _part("torch.fx.experimental.proxy_tensor:get_proxy_mode")
lazy_graph_modules = _part("torch.fx._lazy_graph_module:_use_lazy_graph_module")
decomposition_table = _part("torch._decomp:decomposition_table")
export_utils = _part("torch._export.utils", "_is_cia_op", "_materialize_cpp_cia_ops")
dynamo_config = _part("torch._dynamo:config", "error_on_nested_fx_trace")
CompiledModule = _part("torch._dynamo:OptimizedModule")
fake_config = _part("torch._functorch.config", "fake_tensor_allow_unsafe_data_ptr_access")
fx_config = _part("torch.fx.config", "do_not_emit_stack_traces")

# Autograd
AccumulateGrad = _part("torch._C:_functions.AccumulateGrad")
current_autograd_node = _part("torch._C:_current_autograd_node")
next_sequence_number = _part("torch.autograd:_get_sequence_nr")
run_backward = _part("torch.autograd.graph:_engine_run_backward")

# Private attributes of public objects
_with("OpOverload", torch.ops.aten.add.Tensor, "_opname", "_overloadname", "_schema")
_with("OpOverload", torch.ops.aten.add.Tensor, "_can_decompose")
_with("nn.Module", torch.nn.Module(), "_parameters", "_buffers", "_modules")
_with("autocast", torch.autocast("cpu", enabled=False), "_enabled")
_with("Node", torch.autograd.graph.Node, "_sequence_nr")
_part("torch:Tensor", "_backward_hooks")
_part("torch.distributions:Distribution", "_validate_args")


def has_step_hooks(optimizer: Any) -> bool:
    names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return any(getattr(_with("Optimizer", optimizer, name), name) for name in names)
