"""How the room in /dev/shm shapes a plan."""

import pytest

from ktray.settings import Settings
from tests.planner.hosts import cluster_of, host

MIB = 1 << 20


def plan_on(planner, hardware, **options):
    planner.cluster = cluster_of(hardware)
    return planner.plan(Settings(model="any", **options))


@pytest.fixture
def r1(planner_of):
    return planner_of("R1-UD-Q2_K_XL")


def test_a_roomy_shm_changes_nothing(r1):
    unknown, roomy = (plan_on(r1, host(256, 24, shm_bytes=size)) for size in (None, 2048 * MIB))
    assert (roomy.max_tokens, roomy.object_store_bytes, roomy.notes) == (4096, unknown.object_store_bytes, ())


def test_a_small_model_stays_in_dockers_default_shm(planner_of):
    plan = plan_on(planner_of("tiny"), host(64, shm_bytes=64 * MIB))
    assert (plan.object_store_bytes, plan.notes) == (int(0.9 * 64 * MIB), ())


@pytest.mark.parametrize("replicas", [1, 2])
def test_chunks_shrink_to_keep_the_store_in_shm_and_the_advice_restores_them(r1, replicas):
    plan = plan_on(r1, host(256, 24, shm_bytes=replicas * 256 * MIB), replicas=replicas)
    assert plan.max_tokens == 1024
    assert plan.object_store_bytes < 256 * MIB
    (note,) = plan.notes
    size, unit = note.partition("chunks of 4096 need ")[2].split()[:2]
    advised = int(float(size) * {"MiB": MIB, "GiB": 1024 * MIB}[unit])
    assert plan_on(r1, host(256, 24, shm_bytes=advised), replicas=replicas).max_tokens == 4096

    once_ray_runs = plan_on(r1, host(256, 24, object_store_bytes=plan.object_store_bytes), replicas=replicas)
    assert (once_ray_runs.max_tokens, once_ray_runs.notes) == (1024, plan.notes)


@pytest.mark.parametrize("free", [0, 64 * MIB])
def test_a_store_that_cannot_fit_goes_to_disk_with_a_note_and_full_chunks(r1, free):
    plan = plan_on(r1, host(256, 24, shm_bytes=free))
    assert plan.max_tokens == 4096
    (note,) = plan.notes
    assert "a file on disk" in note
    assert "--shm-size" in note
    running = host(256, 24, shm_bytes=free, object_store_bytes=plan.object_store_bytes, object_store_on_disk=True)
    assert plan_on(r1, running).notes == plan.notes
