"""`options(kernels)` puts Cubinet into `torch.compile`. Importing this imports Inductor."""

from cubinet.torch.inductor import options

__all__ = ["options"]
