import pytest

from tests.released.release import MISSING, Release, is_in_history


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    if not is_in_history():
        pytest.skip(MISSING)
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def released_bundle(release, tmp_path_factory):
    """Really compiled. Tests copy it before they change it."""
    return release.build_bundle(tmp_path_factory.mktemp("released") / "bundle")
