"""Bindings and `raymesh doctor` on a real Ray, with one node of simulated devices per vendor.

RAYMESH_TEST_HARDWARE=nvidia (or intel, amd, tpu) runs the same tests on this machine's devices.
"""

import json
import os

import pytest
import ray
from click.testing import CliRunner
from samples import assert_has_the_fields_of

import raymesh
from raymesh import ConfigError, Scale
from raymesh._cli.doctor import doctor

HARDWARE = os.environ.get("RAYMESH_TEST_HARDWARE")
VENDORS = {
    "nvidia": ("CUDA_VISIBLE_DEVICES", "cuda:0"),
    "intel": ("ZE_AFFINITY_MASK", "xpu:0"),
    "amd": ("HIP_VISIBLE_DEVICES", "cuda:0"),
    "tpu": ("TPU_VISIBLE_CHIPS", "xla"),
}
# Ray takes a node's vendor from the first of these libraries that counts a device.
STAND_INS = {
    "intel": (
        "dpctl",
        """
class SyclContext:
    device_count, name = 2, "Intel(R) Data Center GPU Max 1550"
    def __init__(self, selector): pass
SyclDevice = SyclContext
""",
    ),
    "amd": (
        "amdsmi",
        """
class AmdSmiInitFlags: INIT_AMD_GPUS = 2
AmdSmiMemoryType, AmdSmiLibraryException = None, OSError
def amdsmi_init(flags): pass
def amdsmi_shut_down(): pass
def amdsmi_get_processor_handles(): return [0, 1]
def amdsmi_get_gpu_id(handle): return 0x74A1
""",
    ),
}


def node_options(vendor, folder):
    options = {"num_cpus": 0, "labels": {"vendor": vendor}}
    if vendor == "tpu":
        from ray.util.tpu import get_num_tpu_chips_on_node

        return options | {"resources": {"TPU": get_num_tpu_chips_on_node() if HARDWARE else 4}}
    if HARDWARE:
        import torch

        return options | {"num_gpus": torch.accelerator.device_count()}
    if vendor in STAND_INS:
        module, source = STAND_INS[vendor]
        (folder / f"{module}.py").write_text(source)
        path = [str(folder), os.environ.get("PYTHONPATH")]
        options["env"] = {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    return options | {"num_gpus": 2}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert HARDWARE in (None, *VENDORS), f"RAYMESH_TEST_HARDWARE takes one of {list(VENDORS)}"
    vendors = [HARDWARE] if HARDWARE else VENDORS
    head, *others = (node_options(vendor, tmp_path_factory.mktemp(vendor)) for vendor in vendors)
    with raymesh.testing.Cluster(**head) as cluster:
        for options in others:
            cluster.add_node(**options)
        yield cluster


class Holder:
    def report(self, variable):
        me = raymesh.context()
        return list(me.devices), os.environ.get(variable)

    def device(self):
        import torch

        device = raymesh.context().device
        if HARDWARE and device.type != "xla":
            assert torch.ones(3, device=device).sum().item() == 3
        return str(device)


def spawn(mesh, vendor, count, each=1, env=None):
    if HARDWARE not in (None, vendor):
        pytest.skip(f"needs {vendor} hardware")
    kind = "TPU" if vendor == "tpu" else "GPU"
    if (found := ray.cluster_resources().get(kind, 0)) < count * each and HARDWARE:
        pytest.skip(f"needs {count * each} {kind}s, found {found:g}")
    holds = {"resources": {"TPU": each}} if vendor == "tpu" else {"gpus": each}
    scale = Scale(count, cpus=0, labels={"vendor": vendor}, timeout=60, **holds)
    group = mesh.spawn(Holder, scale=scale, runtime_env=env and {"env_vars": env})
    return group.result()


@pytest.mark.parametrize("vendor", VENDORS)
def test_members_hold_distinct_devices_that_their_masks_name(mesh, vendor):
    variable, device = VENDORS[vendor]
    with spawn(mesh, vendor, 2) as group:
        reports = group.call(Holder.report, variable).result()
        assert all(ids == [mask] for ids, mask in reports)
        assert reports[0] != reports[1]
        assert group[0].call(Holder.device).result() == device
        shown = {member.devices for member in mesh.status().result().members}
        assert shown == {tuple(ids) for ids, _ in reports}


def test_shares_of_a_gpu_may_meet_on_one(mesh):
    with spawn(mesh, "nvidia", 2, each=0.25) as group:
        reports = group.call(Holder.report, "CUDA_VISIBLE_DEVICES").result()
        assert all(ids == [mask] for ids, mask in reports)


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_mask_that_ray_may_not_set_is_refused(mesh, vendor):
    variable = VENDORS[vendor][0]
    switch = f"RAY_EXPERIMENTAL_NOSET_{variable}"
    # An empty mask would leave Ray no ids, so this one just names too many.
    with pytest.raises(ConfigError, match=f"rank 0 on node \\w+ .*{variable}.* Unset {switch}"):
        spawn(mesh, vendor, 1, env={switch: "1", variable: "0,1"})


def test_a_mask_that_gives_two_members_one_gpu_is_refused_and_frees_them(mesh):
    with pytest.raises(ConfigError, match=r"so does rank 0 .*CUDA_VISIBLE_DEVICES.*runtime_env"):
        spawn(mesh, "nvidia", 2, env={"CUDA_VISIBLE_DEVICES": "0"})
    with spawn(mesh, "nvidia", 1, each=2) as group:
        ids, mask = group[0].call(Holder.report, "CUDA_VISIBLE_DEVICES").result()
        assert len(set(ids)) == 2
        assert ids == mask.split(",")


def test_intels_selector_binds_alone_but_not_on_top_of_the_mask(mesh):
    selector = {"ONEAPI_DEVICE_SELECTOR": "level_zero:1"}
    as_older_ray = selector | {"RAY_EXPERIMENTAL_NOSET_ZE_AFFINITY_MASK": "1"}
    with spawn(mesh, "intel", 1, env=as_older_ray) as group:
        assert group[0].call(Holder.report, "ZE_AFFINITY_MASK").result() == (["1"], None)
    with pytest.raises(ConfigError, match="Unset ONEAPI_DEVICE_SELECTOR"):
        spawn(mesh, "intel", 1, env=selector)


def test_doctor_passes_a_healthy_cluster(mesh):
    name = mesh.name
    result = CliRunner().invoke(doctor, ["--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert mesh.status().result().name == name, "the doctor must leave other meshes alone"
    if HARDWARE:  # one machine: its devices decide which of the other checks can run
        assert checks["one-gpu"]["outcome"] == ("skipped" if HARDWARE == "tpu" else "passed")
        return
    assert_has_the_fields_of("doctor-v1", json.loads(result.stdout))
    others = {name: each["outcome"] for name, each in checks.items() if each["outcome"] != "passed"}
    assert others == {"transport-nccl": "skipped", "transport-nixl-gpu": "skipped"}
    assert "dpctl counts 2 Intel" in checks["nodes"]["detail"]
    distinct, spread = checks["distinct-gpus"]["probes"], checks["gpu-spread"]["probes"]
    assert len({(probe["node_id"], *probe["ids"]) for probe in distinct}) == 6
    assert len({probe["worker_id"] for probe in distinct}) == 6
    assert all(probe["address"] and probe["ids"] == [probe["mask"]] for probe in distinct)
    variables = [VENDORS[vendor][0] for vendor in ("nvidia", "amd", "intel")]
    assert sorted(probe["variable"] for probe in spread) == variables
