"""The errors that Cubinet raises on purpose."""


class Error(Exception):
    """Base of every Cubinet error."""


class BundleError(Error):
    """A bundle is missing, damaged, inconsistent, or cannot be loaded on this host."""


class NoKernelError(Error):
    """The call is valid, but no artifact in the loaded bundles serves it."""


class ArgumentError(Error, ValueError):
    """The call itself is invalid, whatever the bundles hold."""


class LaunchError(Error, RuntimeError):
    """CUDA refused a launch, or a question about the GPU."""
