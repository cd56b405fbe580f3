"""What the plugin's tests share, with and without a GPU."""

from cubinet import Kernels


def loader_of(layer):
    """The open bundles that the layer runs in, or None if it runs in vLLM."""
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    for holder in (method, *getattr(method, "__dict__", {}).values()):
        if isinstance(kernels := getattr(holder, "kernels", None), Kernels):
            return kernels
    return None


def operations(model):
    """Those that Cubinet has run for the model."""
    loaders = {loader_of(layer) for layer in model.modules()} - {None}
    return {call.partition(":")[0] for kernels in loaders for call in kernels.stats().hits}


def distance(found, expected):
    return (found - expected).square().mean().sqrt().item()
