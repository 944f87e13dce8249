"""Two processes on loopback, and two devices in one process, against one device."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ranks
from support import assert_close

from ppl_vae.backends import get_backend

SECONDS = 150
SCRIPT = Path(ranks.__file__)


def run_together(commands, environments):
    """jax catches SIGTERM, so whatever outlives the limit is killed."""
    processes = [
        subprocess.Popen(command, env=os.environ | environment, start_new_session=True)
        for command, environment in zip(commands, environments, strict=True)
    ]
    try:
        assert [process.wait(SECONDS) for process in processes] == [0] * len(processes)
    finally:
        for process in (process for process in processes if process.poll() is None):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def assert_like_one_device(together, alone, replicas):
    """The mean of independent draws has variance 1 / replicas; of shared ones, 1."""
    full_steps = together["noise"].reshape(-1, 4)[:, :3]
    assert full_steps.var() * replicas == pytest.approx(1, abs=0.25)
    assert_close(
        *({n: x for n, x in run.items() if n != "noise"} for run in (together, alone)), 1e-5
    )


def torchrun_like(backend, command):
    """Two workers in torchrun's environment. torchrun itself would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, agent = listener.getsockname()[1], None
    if backend == "pyro":
        from torch.distributed import TCPStore

        agent = TCPStore(
            "127.0.0.1", port, 2, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    listener.close()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    run_together([command] * 2, [shared | {"RANK": r, "LOCAL_RANK": r} for r in "01"])
    del agent


def test_two_processes_train_as_one(ppl, tmp_path):
    torchrun_like(ppl.name, [sys.executable, SCRIPT, ppl.name, tmp_path])
    first, second = (pickle.loads((tmp_path / f"{r}.pickle").read_bytes()) for r in "01")
    assert (first.pop("writes") > 0, second.pop("writes")) == (True, 0)
    for name in first:
        assert_close(first[name], second[name], 0)
    assert_like_one_device(first["shared"], ranks.shared_data(ppl, device="cpu"), 2)
    assert first["codebook"]["codebook/hits"].sum() == pytest.approx(4 * (1 - 0.98**12), 1e-4)
    assert_close(first["resumed"], first["codebook"], 0)
    np.testing.assert_allclose(first["own"]["w"], -2 / 6, rtol=1e-6)


SHARDED = """
import pickle, sys
sys.path.insert(0, sys.argv[1])
import ranks
from ppl_vae.backends import get_backend
pickle.dump(ranks.shared_data(get_backend("numpyro"), device="all"), open(sys.argv[2], "wb"))
"""


def test_two_jax_devices_train_as_one(tmp_path):
    command = [sys.executable, "-c", SHARDED, SCRIPT.parent, tmp_path / "result"]
    run_together([command], [{"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}])
    alone = ranks.shared_data(get_backend("numpyro"), device="cpu")
    assert_like_one_device(pickle.loads((tmp_path / "result").read_bytes()), alone, 2)
