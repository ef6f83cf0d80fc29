"""Reading and checking accelerator bindings, without Ray."""

import pickle
import sys
from types import SimpleNamespace

import pytest

from raymesh import ConfigError
from raymesh._accelerators import Binding, check_bindings, count_intel_gpus, read_binding

CUDA, HIP, ZE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
SELECTOR, CHIPS = "ONEAPI_DEVICE_SELECTOR", "TPU_VISIBLE_CHIPS"
INTEL_NODE = {"accelerator_type:Intel-GPU-Max-1550": 1}


def gpus(ids, environ, node=None):
    return read_binding({"GPU": ids, "TPU": []}, environ, node or {})


def chips(ids, environ):
    return read_binding({"GPU": [], "TPU": ids}, environ, {"TPU": 4})


@pytest.mark.parametrize(
    ("ids", "environ", "device_type", "variable"),
    [
        (["GPU-8f2a"], {CUDA: "GPU-8f2a"}, "cuda", CUDA),
        (["1"], {HIP: "1", CUDA: "0,1"}, "cuda", HIP),
        (["1"], {CUDA: "1", ZE: "0,1"}, "cuda", CUDA),
        (["1"], {ZE: "1", CUDA: "1"}, "xpu", ZE),
        (["0", "1"], {SELECTOR: "level_zero:0,1"}, "xpu", SELECTOR),
        (["2"], {SELECTOR: "opencl:cpu;level_zero:2"}, "xpu", SELECTOR),
        (["1"], {ZE: "1", SELECTOR: "level_zero:0,1"}, "xpu", ZE),
        (["1"], {ZE: "1", SELECTOR: "level_zero:*"}, "xpu", ZE),
    ],
)
def test_a_mask_that_names_the_ids_passes(ids, environ, device_type, variable):
    binding = pickle.loads(pickle.dumps(gpus(ids, environ)))
    assert (binding.device_type, binding.variable) == (device_type, variable)
    check_bindings([(0, "a", binding)], gpus=len(ids), tpus=0)


def test_ids_follow_the_order_of_the_mask():
    assert gpus(["0", "3"], {CUDA: "3,0"}).ids == ("3", "0")


def test_a_member_without_accelerators_uses_the_cpu_whatever_it_sees():
    binding = gpus([], {CUDA: "0,1"})
    assert (binding.ids, binding.device_type) == ((), "cpu")
    check_bindings([(0, "a", binding), (1, "a", Binding())], gpus=0, tpus=0)


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        (gpus([], {}), f"holds none \\({CUDA} is not set"),
        (gpus(["1"], {CUDA: "0"}), f"{CUDA}='0'"),
        (gpus(["1"], {CUDA: "0,1"}), f"{CUDA}='0,1'"),
        (gpus(["1"], {HIP: ""}), f"{HIP}=''"),
        (gpus(["1"], {CUDA: "1"}, INTEL_NODE), f"{ZE} is not set"),
        (gpus(["1"], {SELECTOR: "opencl:1"}), f"{SELECTOR}='opencl:1'"),
        (gpus(["1"], {ZE: "1", SELECTOR: "level_zero:1"}), f"hides it. Unset {SELECTOR}"),
    ],
)
def test_a_wrong_binding_names_rank_node_and_variable(binding, words):
    with pytest.raises(ConfigError, match=f"rank 3 on node abc .*{words}"):
        check_bindings([(3, "abc", binding)], gpus=1, tpus=0)


def test_only_whole_gpus_on_one_node_must_differ():
    binding = gpus(["0"], {CUDA: "0"})
    check_bindings([(0, "a", binding), (1, "b", binding)], gpus=1, tpus=0)
    check_bindings([(0, "a", binding), (1, "a", binding)], gpus=0.5, tpus=0)
    with pytest.raises(ConfigError, match="rank 1 on node a holds GPU 0, and so does rank 0"):
        check_bindings([(0, "a", binding), (1, "a", binding)], gpus=1, tpus=0)


def test_only_a_whole_tpu_host_goes_without_a_mask():
    check_bindings([(0, "a", chips(list("0123"), {}))], gpus=0, tpus=4)
    with pytest.raises(ConfigError, match=f"{CHIPS} is not set"):
        check_bindings([(0, "a", chips(list("01"), {}))], gpus=0, tpus=2)
    with pytest.raises(ConfigError, match=f"holds none \\({CHIPS}"):
        check_bindings([(0, "a", chips([], {}))], gpus=0, tpus=2)


def test_the_tpu_mask_names_chips_where_ray_counts_cores():
    assert chips(["2", "3"], {CHIPS: "1", "RAY_TPU_RESOURCE_PER_CHIP": "2"}).problem is None
    assert chips(["2", "3"], {CHIPS: "1"}).problem


def test_a_failed_count_of_intel_gpus_is_zero(monkeypatch):
    working = SimpleNamespace(SyclContext=lambda _: SimpleNamespace(device_count=3))
    broken = SimpleNamespace(SyclContext=lambda _: 1 / 0)
    for dpctl, count in ((working, 3), (broken, 0), (None, 0)):
        monkeypatch.setitem(sys.modules, "dpctl", dpctl)
        assert count_intel_gpus() == count
