import functools
import os
import sys
from importlib.metadata import version

import pytest

import ppl_vae as pv
from ppl_vae.backends import get_backend

# The programs are tiny, so compiling is most of jax's time.
OLDER_EMITTERS = (
    " --xla_cpu_use_fusion_emitters=false" if version("jax").startswith("0.10.") else ""
)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + OLDER_EMITTERS)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares a GPU


@pytest.fixture(params=["pyro", "numpyro"])
def backend(request):
    return request.param


@pytest.fixture
def ppl(backend):
    return get_backend(backend)


@pytest.fixture
def fit():
    """`pv.fit` with no progress bar, and on the CPU, where runs repeat exactly."""
    return functools.partial(pv.fit, progress=False, device="cpu")


@pytest.fixture(autouse=True)
def empty_param_store():
    if "pyro" in sys.modules:
        sys.modules["pyro"].clear_param_store()
