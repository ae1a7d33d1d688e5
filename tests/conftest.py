import gc
import os

import pytest

# The second is loaded already if the project's entry point is installed.
pytest_plugins = ["pytester", "tir.pytest_plugin"]
pytest.register_assert_rewrite("plain_python")
# JAX runs each reference once, on small arrays, so optimizing them takes longer than it saves.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


def pytest_configure():
    """Otherwise collections of garbage walk again and again through JAX and all that is loaded."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_logfinish():
    """What a test leaves in the caches is looked at just once."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def kernel_seed(pytestconfig):
    """The shared checks are plain functions, which cannot ask for a fixture."""
    import plain_python

    plain_python.SEED = pytestconfig.getoption("tir_seed")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Keeps the user's cache out of it.

    The workers of `pytest -n` share one folder, as the cache allows.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if base.name.startswith("popen-gw") else base) / "kernels"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIR_CACHE_DIR", str(folder))
        yield folder
