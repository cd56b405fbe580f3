"""The builder's errors. The command exits 2 on the first and 1 on the second."""

from cubinet.errors import Error


class ManifestError(Error):
    """The request is wrong, and nothing was compiled."""


class BuildError(Error):
    """A valid build could not be finished."""
