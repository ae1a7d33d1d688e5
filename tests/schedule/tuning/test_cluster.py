"""On a real Ray instance of two nodes, which stays on the loopback interface."""

import os
import signal
import tempfile

import numpy as np
import pytest

import tir
from tir import f32
from tir.codegen.c.host import host_cpu
from tir.schedule import RayExecutor, TuningError, shard

ENVIRONMENT = {
    # or it finds its own address by a route to a public one
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "OMP_NUM_THREADS": "1",
}
NODE = {
    "num_gpus": 0,
    "resources": {"TPU": 0},  # for a TPU it would ask a cloud's metadata server
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 80 << 20,
    "include_dashboard": False,
    "include_log_monitor": False,
}
needs_two_kinds = pytest.mark.skipif(
    host_cpu().vector_bytes == 16, reason="this CPU has no narrower vectors"
)


@pytest.fixture(scope="module")
def ray():
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        for name, value in {
            **ENVIRONMENT,
            "RAY_TMPDIR": folder,
            "PYTHONPATH": os.path.dirname(tir.__path__[0]),
        }.items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, (
            "Ray was imported before its environment was set"
        )
        with pytest.raises(TuningError, match=r"call ray.init\(\) first"):
            RayExecutor()
        # Even with no dashboard and no usage statistics, this server asks the metadata addresses
        # which cloud it is in.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **keywords: None)
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=2, **NODE)
            with pytest.MonkeyPatch.context() as other:
                if host_cpu().vector_bytes > 16:
                    other.setenv("CC", f"{os.environ.get('CC') or 'cc'} -march=x86-64")
                cluster.add_node(num_cpus=1, **NODE)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
            assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_a_tuning_spreads_over_like_nodes_and_outlives_a_killed_worker(ray, lab, tmp_path):
    tuner = os.getpid()

    def space(sch):
        size = sch.sample_categorical(range(2, 9), name="size")
        sch.split(sch.get_loops("B")[0], [None, size])
        if os.getpid() != tuner:
            (tmp_path / f"actor {os.getppid()} {host_cpu().vector_bytes}").touch()
            if size == 5 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getppid(), signal.SIGKILL)  # the Ray worker whose station this is

    tuned = lab.tune(space, ray=True, records=lab.file)
    assert sorted((trial.decisions.get("size", 2), trial.status) for trial in tuned.trials) == [
        (n, "ok") for n in range(2, 9)
    ]
    actors = [path.name.split() for path in tmp_path.glob("actor *")]
    assert (tmp_path / "killed").exists() and len(
        actors
    ) >= 3  # two, and one in the place of the dead
    assert {int(width) for _, _, width in actors} == {host_cpu().vector_bytes}
    assert lab.query("SELECT hardware FROM tasks") == [(tuned.hardware,)]
    lab.until(lambda: ray.available_resources().get("CPU") == 3)


@needs_two_kinds
def test_unlike_hardware_is_kept_apart(ray, lab):
    assert (
        "128-bit"
        in lab.tune(
            lab.among("right", "crashes"), ray=True, hardware="128-BIT", records=lab.file
        ).hardware
    )
    assert "code" not in tir.schedule.auto_schedule(lab.program, records=lab.file).trace.decisions


def test_what_the_cluster_lacks(ray, lab, monkeypatch):
    with pytest.raises(TuningError, match="no node of the Ray cluster has a GPU"):
        lab.tune(None, target="cuda", ray=True)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with pytest.raises(TuningError, match="no hardware like 'abacus', only: .* 2 threads"):
        lab.tune(None, ray=True, hardware="abacus")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with pytest.raises(TuningError, match="no node of the Ray cluster has 3 CPUs"):
        lab.tune(None, ray=True)


def test_shards(ray):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((30, 50), (50, 40)))
    with RayExecutor(num_cpus=2) as executor:
        np.testing.assert_array_equal(
            shard(tir.einsum("ik,kj->ij", f32[30, 50], f32[50, 40]), ("A", 1), 3).run(
                executor, a, b
            ),
            a @ b,
        )
        with pytest.raises(tir.ProgramError, match="operand"):
            executor.submit(tir.einsum, "i,i->", f32[3]).result()
