"""Every private name of torch that the loader relies on, but for the marker on the twins in loading.py.

They are looked up when first used, so a torch that lacks one gets a clear error, and only where it matters.
"""

from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar

import torch

from cubinet.errors import Error

Function = TypeVar("Function", bound=Callable[..., object])


class Private:
    """One such name. Call it to get the object."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._found: Any = None

    def __call__(self) -> Any:
        if self._found is None:
            module, _, name = self.path.partition(":")
            try:
                self._found = attrgetter(name)(import_module(module))
            except (ImportError, AttributeError) as error:
                raise Error(
                    f"torch {torch.__version__} has no {module}.{name}, which Cubinet needs. "
                    "Use torch 2.11 to 2.16, or a newer Cubinet"
                ) from error
        return self._found


# A cached call uses what `torch.compile`'s own code does, at a fraction of the public functions' cost.
TENSOR_GUARDS = Private("torch._C._dynamo.guards:TensorGuards")
EMPTY_STRIDED = Private("torch._C._dynamo.guards:_empty_strided_cuda")
INCREMENT_VERSION = Private("torch._C:_increment_version")
CURRENT_STREAM = Private("torch._C:_cuda_getCurrentRawStream")
CURRENT_GPU = Private("torch._C:_cuda_getDevice")
DUAL_LEVEL = Private("torch.autograd.forward_ad:_current_level")
DLPACK_EXCHANGE = Private("torch:Tensor.__dlpack_c_exchange_api__")  # without it, importing tvm_ffi starts a compiler

# Whether a tracer, a transform or a mode is at work.
IS_KEY_INCLUDED = Private("torch._C:_dispatch_tls_is_dispatch_key_included")
IS_KEY_EXCLUDED = Private("torch._C:_dispatch_tls_is_dispatch_key_excluded")
COUNT_DISPATCH_MODES = Private("torch._C:_len_torch_dispatch_stack")
EXCLUDE_KEY = Private("torch._C:_SetExcludeDispatchKeyGuard")
FUNCTION_MODES = Private("torch.overrides:_get_current_function_mode_stack")
IS_TRANSFORMED = Private("torch._C._functorch:is_functorch_wrapped_tensor")
FAKE_TENSOR = Private("torch._subclasses.fake_tensor:FakeTensor")

# Writing to a view in a functional graph.
FUNCTIONAL_TENSOR = Private("torch._subclasses.functional_tensor:FunctionalTensor")
FUNCTIONAL_MODE = Private("torch._subclasses.functional_tensor:FunctionalTensorMode")
BASE_OF = Private("torch._higher_order_ops.auto_functionalize:get_base")

# Telling 0.0 from -0.0 in Dynamo's guards.
COMPTIME = Private("torch._dynamo.comptime:comptime")
TRACKER_OF = Private("torch._dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker")
ATTRIBUTE_SOURCE = Private("torch._dynamo.source:AttrSource")
CALL_SOURCE = Private("torch._dynamo.source:CallFunctionNoArgsSource")
EQUALS_MATCH = Private("torch._dynamo.guards:GuardBuilder.EQUALS_MATCH")
INSTALL_GUARD = Private("torch._dynamo.guards:install_guard")

# Counting a model's weights, with none of the hooks that `state_dict` runs.
SAVE_OWN_STATE = Private("torch.nn:Module._save_to_state_dict")

# A packed layer's `weight`.
MAKE_WRAPPER = Private("torch:Tensor._make_wrapper_subclass")
MAP_LEAVES = Private("torch.utils._pytree:tree_map_only")

# The Inductor pass.
GRAPH_PASS = Private("torch._inductor.custom_graph_pass:CustomGraphPass")

# The vLLM plugin's pass.
TRACE_DECOMPOSED = Private("torch._inductor.pattern_matcher:fwd_only")
PATTERN_OF = Private("torch._inductor.pattern_matcher:fx_to_pattern")


def constant_under_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would spend a second importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
