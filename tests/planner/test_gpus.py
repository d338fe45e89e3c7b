"""Every GPU is either used, or named with the reason why it is not."""

import pytest

from ktray.errors import PlanError
from ktray.planner.cuda_probe import ask_cuda
from ktray.planner.gpu_names import problem_by_name
from ktray.planner.hardware import probe_gpus
from ktray.planner.planner import make_plan
from ktray.settings import Settings
from tests.planner.hosts import GIB, cluster_of
from tests.planner.machines import CUDA_UUID, GB10_GPU, RTX_3090, TESLA_P40

NO_PERMISSION = dict.fromkeys(["memory.free", "memory.total"], "[Insufficient Permissions]")
H100_WITH_MIG = {"name": "NVIDIA H100", "compute_cap": 9.0, "mig.mode.current": "Enabled"}


@pytest.fixture
def plan(planner_of):
    return lambda *hosts, **options: make_plan(Settings(model="any", **options), planner_of("tiny").model, *hosts)


@pytest.mark.parametrize(
    ("visible", "numbers"), [(None, "01"), ("1,0", "01"), ("GPU-1", "1"), (" 1, ", "1"), ("", ""), ("-1", "")]
)
def test_gpus_follow_cuda_visible_devices(machine, monkeypatch, visible, numbers):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    hardware = machine.add_nvidia(RTX_3090, RTX_3090, numa_nodes=[-1, -1]).probe()
    assert [gpu.uuid for gpu in hardware.usable_gpus] == [f"GPU-{number}" for number in numbers]
    assert not hardware.gpu_notes


def test_a_name_in_cuda_visible_devices_that_is_no_gpu_gets_a_note(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    hardware = machine.add_nvidia(RTX_3090).probe()
    assert len(hardware.gpus) == 1
    assert hardware.gpu_notes == ("CUDA_VISIBLE_DEVICES names 2, which nvidia-smi does not list",)


def test_fields_that_do_not_matter_may_be_missing(machine):
    """WSL2 and vGPU guests leave out the like of these."""
    card = RTX_3090 | {"pstate": "[Not Supported]", "pci.bus_id": "[N/A]", "name": "GRID A100D-20C, rev. 2"}
    (gpu,) = machine.add_nvidia("WARNING: infoROM is corrupted at gpu 0000:01:00.0", card).probe().usable_gpus
    assert (gpu.name, gpu.free_bytes, gpu.capability) == ("GRID A100D-20C, rev. 2", 24000 << 20, 8.6)


@pytest.mark.parametrize(
    ("card", "behaviour", "selector", "prefix"),
    [
        (RTX_3090 | NO_PERMISSION, {}, "GPU-0", "GPU"),
        (RTX_3090, {"unknown_field": "compute_cap"}, "GPU-0", "GPU"),
        (RTX_3090 | {"uuid": "[N/A]", "driver_version": "[N/A]"}, {}, "0", "GPU"),
        (H100_WITH_MIG | NO_PERMISSION, {}, "0", "MIG"),
        (H100_WITH_MIG | {"memory.free": 81000, "memory.total": 81559}, {}, "0", "MIG"),
    ],
)
def test_cuda_describes_a_card_that_nvidia_smi_cannot(machine, card, behaviour, selector, prefix):
    (gpu,) = machine.add_nvidia(card, **behaviour).add_cuda(selector).probe().usable_gpus
    assert (gpu.uuid, gpu.free_bytes, gpu.capability) == (f"{prefix}-{CUDA_UUID}", 19 * GIB, 9.0)


def test_a_mig_instance_can_be_chosen_by_its_uuid(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", instance := f"MIG-{CUDA_UUID}")
    hardware = machine.add_nvidia(H100_WITH_MIG).add_cuda(instance).probe()
    assert ([gpu.uuid for gpu in hardware.usable_gpus], hardware.gpu_notes) == ([instance], ())


def test_unified_memory_is_divided_between_the_gpu_and_the_host(machine, plan):
    hardware = machine.add_nvidia(GB10_GPU).add_cuda("GPU-0", integrated=1).probe()
    (gpu,) = hardware.usable_gpus
    assert (gpu.free_bytes, hardware.memory_bytes, hardware.available_bytes) == (225 * GIB, 31 * GIB, 15 * GIB)
    assert "all experts on the GPU" in plan(hardware).summary()
    assert plan(hardware, device="cpu", cache_ram="200GiB").ram_pages
    with pytest.raises(PlanError, match=r"the host is .* short"):
        plan(hardware, cache_ram="200GiB")


@pytest.mark.parametrize(
    ("failed", "status", "cause"),
    [
        (TESLA_P40, 0, r"\(Tesla P40\) cannot be used: it has compute capability 6.1, and ktray needs .* 8.0"),
        ("Unable to determine the device handle for GPU1: 0000:0A:00.0: Unknown Error", 0, "0000:0a:00.0.*Unknown"),
        ("Unable to determine the device handle for GPU 0000:0A:00.0: GPU is lost.", 15, "0000:0a:00.0.*GPU is lost"),
        (RTX_3090 | {"pstate": "[GPU requires reset]"}, 0, "reports 'GPU requires reset'"),
        (RTX_3090 | {"memory.free": "[Unknown Error]"}, 0, r"CUDA cannot open it \(.*CUDA_ERROR_NO_DEVICE\)"),
        (H100_WITH_MIG, 0, "in MIG mode, so it needs an instance"),
    ],
)
def test_an_unusable_card_is_named_and_the_others_are_used(machine, plan, failed, status, cause):
    hardware = machine.add_nvidia(RTX_3090, failed, RTX_3090, status=status).probe()
    planned = plan(hardware)
    assert [stage.gpu.uuid for stage in planned.stages] == ["GPU-0", "GPU-2"]
    with pytest.raises(PlanError, match=f"^GPU 1 .*{cause}.*CUDA_VISIBLE_DEVICES") as refusal:
        plan(hardware, stages=2)
    assert str(refusal.value).startswith(planned.notes[0])


@pytest.mark.parametrize(
    ("card", "behaviour", "version"),
    [
        (RTX_3090 | {"driver_version": "570.86.15"}, {}, "570.86.15"),
        (RTX_3090 | {"driver_version": "470.256.02"}, {"unknown_field": "compute_cap"}, "470.256.02"),
        ({"name": "Orin (nvgpu)", "uuid": "[N/A]", "pci.bus_id": "[N/A]", "driver_version": "540.4.0"}, {}, "540.4.0"),
    ],
)
def test_with_an_old_driver_the_model_runs_on_the_cpu_and_the_plan_says_so(machine, plan, card, behaviour, version):
    hardware = machine.add_nvidia(card, **behaviour).add_cuda("GPU-0", version=12080).probe()
    cause = f"cannot be used: the NVIDIA driver is version {version}, and ktray needs 580 or later"
    planned = plan(hardware)
    assert not planned.distinct_gpus
    assert planned.notes[0].endswith(cause)
    assert planned.notes[1] == "no GPU can be used, so the whole model runs on the CPU"
    assert not plan(hardware, device="cpu").notes
    for options in ({"device": "cuda"}, {"cache_ram": "1TiB"}):
        with pytest.raises(PlanError, match=cause):
            plan(hardware, **options)


def test_a_node_that_is_passed_over_for_its_card_is_named(machine, plan):
    old, new = (machine.add_nvidia(card).probe() for card in (TESLA_P40, RTX_3090))
    planned = plan(*cluster_of(old, new))
    assert planned.hosts == ("b",)
    assert planned.notes[0].startswith("GPU 0 (Tesla P40) on a cannot be used")


def test_a_broken_driver_is_quoted(machine, plan):
    machine.add_nvidia("Failed to initialize NVML: Driver/library version mismatch", status=18)
    assert "(Failed to initialize NVML: Driver/library version mismatch); reboot" in plan(machine.probe()).notes[0]


@pytest.mark.parametrize(
    ("device", "alone", "beside_a_usable_card"),
    [
        ({"vendor": "0x10de", "driver": "nouveau"}, "nvidia-smi is missing", "bound to the driver nouveau"),
        ({"vendor": "0x10de", "kind": "0x030200"}, "nvidia-smi is missing", "has not taken it"),
        ({"vendor": "0x10de", "driver": "nvidia"}, "--gpus all", None),
        ({"vendor": "0x10de", "kind": "0x040300"}, None, None),
        ({"vendor": "0x1002", "mem_info_vram_total": 24 * GIB}, "the AMD GPU", "the AMD GPU"),
        ({"vendor": "0x1002", "kind": "0x120000"}, "the AMD GPU", "the AMD GPU"),
        ({"vendor": "0x1002", "mem_info_vram_total": GIB // 2}, "the AMD GPU", None),
        ({"vendor": "0x8086"}, "the Intel GPU", "the Intel GPU"),
        ({"vendor": "0x8086", "address": "0000:00:02.0"}, "the Intel GPU", None),
        ({"vendor": "0x1a03"}, None, None),  # a server's management console
    ],
)
def test_cards_that_nvidia_smi_does_not_list_are_found_on_the_bus(machine, device, alone, beside_a_usable_card):
    machine.add_pci(**{"address": "0000:03:00.0"} | device)
    notes = [machine.probe().gpu_notes, machine.add_nvidia(RTX_3090).probe().gpu_notes]
    for found, expected in zip(notes, (alone, beside_a_usable_card), strict=True):
        assert [expected in note for note in found] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("cause", "names"),
    [
        ("AMD", "Radeon RX 7900 XTX, 7900xtx, RX7900XT, rx 9070, AMD Instinct MI300X, MI50, W7900, R9700, Strix Halo"),
        ("Intel", "Intel Arc A770, Arc Pro B60, B580, Gaudi 3"),
        ("Apple", "M3 Ultra"),
        ("Turing", "RTX 2080 Ti, 2080ti, rtx2060s, GTX 1660 Super, Tesla T4, Quadro RTX 6000, RTX 8000, TITAN RTX"),
        ("Volta", "Tesla V100-SXM2-32GB, V100S, NVIDIA TITAN V, Quadro GV100"),
        ("Pascal", "Tesla P40, p40, 2x P40, tesla_p4, P100-PCIE-16GB, P102-100, GTX1080Ti, Titan Xp, Quadro P6000"),
        ("Maxwell", "Tesla M40, GTX 980 Ti, Quadro M6000"),
        ("Kepler", "Tesla K80, K40m, GTX 780"),
        (None, "GPU, RTX 3090, 3090 Ti, RTX 2050, RTX 4090 D, RTX 5060 Ti 16GB, ROG Strix 4090, RTX 4090 (AMD host)"),
        (None, "A2, A10, A30, A40, A100-SXM4-80GB, A800, L4, L40S, H20, H100, GH200, B200, B300, GB10, CMP 90HX"),
        (None, "RTX A400, RTX A2000, A6000, RTX 2000 Ada, RTX 6000 Ada, RTX PRO 6000 Blackwell, GRID A100D-20C"),
    ],
)
def test_unusable_cards_are_known_by_name(cause, names):
    for name in names.split(", "):
        problem = problem_by_name(name)
        assert cause in (problem or "") if cause else problem is None, name


@pytest.mark.gpu
def test_cuda_and_nvidia_smi_agree_on_a_real_card():
    gpu = probe_gpus()[0]
    device = ask_cuda(gpu.uuid)
    assert gpu.is_supported
    assert (device.uuid, device.name, device.capability) == (gpu.uuid[4:], gpu.name, gpu.capability)
    assert device.total_bytes == pytest.approx(gpu.total_bytes, rel=0.05)
    assert device.cuda_version >= 13000
