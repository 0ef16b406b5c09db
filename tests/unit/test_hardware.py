"""Kernels' names tell their precision and family, and GPUs' names their peaks."""

import runpy

import pytest

from support import FAULTS, python
from syncprof.analysis.hardware import Device
from syncprof.analysis.kernel_names import family_of, precision_of, readable
from syncprof.importers import import_traces
from syncprof.runtime import environment


@pytest.mark.parametrize(
    "name,family,precision",
    [
        ("nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_TNN", "matmul", "half"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_TNN", "matmul", "half"),
        ("nvjet_sm100_qqtst_256x128_128x6_2x2_h_bz_TNT", "matmul", "8-bit"),
        ("sm89_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n", "matmul", "8-bit"),
        (
            "cutlass::Kernel<ImplicitGemmConvolution<tfloat32_t, float>>",
            "convolution",
            "tf32",
        ),
        (
            "cudnn::winograd_nonfused::winogradForwardData4x4<float>",
            "convolution",
            "single",
        ),
        ("fbgemm_gpu::split_embedding_forward<float>", "", "single"),
        ("ampere_sgemm_128x64_nn", "matmul", "single"),
        ("my_own_kernel", "", ""),
    ],
)
def test_kernel_names(name, family, precision):
    assert (family_of(name), precision_of(name)) == (family, precision)


def test_a_name_that_was_not_demangled_is_readable():
    assert (
        readable("_ZN7cutlass4conv9fprop_f32INS_4gemm5ShapeILi128EEEEEvv")
        == "fprop_f32"
    )


@pytest.mark.parametrize(
    "name,capability,half_tflops,gb_per_s",
    [
        ("NVIDIA H100 PCIe", (9, 0), 756, 2000),
        ("NVIDIA H100 80GB HBM3", (9, 0), 989.4, 3350),
        ("A100-SXM4-40GB", (8, 0), 312, 1555),
        ("NVIDIA A10G", (8, 6), 70, 600),
        ("NVIDIA B200", (10, 0), 2250, 7672),
        ("AMD Instinct MI300X", (9, 4), 1307.4, 5300),
    ],
)
def test_peaks_go_by_the_whole_name(name, capability, half_tflops, gb_per_s):
    peaks = Device(name, capability).peaks()
    assert (peaks["half"], peaks["bytes"]) == (half_tflops * 1e12, gb_per_s * 1e9)
    assert peaks["8-bit"] == 2 * peaks["half"]


def test_a_part_of_a_name_gives_no_peaks():
    assert Device("NVIDIA RTX A1000", (8, 6), 16).peaks() == {}


def test_gains_of_lower_precision():
    assert Device("NVIDIA A10G", (8, 6)).gain("single", "tf32") == 1
    assert Device("NVIDIA GeForce RTX 4090", (8, 9)).gain("single", "tf32") == 1.39
    assert Device("NVIDIA of the future", (15, 0)).gain("single", "half") == 4
    assert Device("AMD Radeon of the future", (15, 0)).gain("single", "half") == 0


def test_a_new_gpu_gets_advice_on_precision(tmp_path):
    run = python(tmp_path, FAULTS / "gpu" / "new_gpu_gets_no_precision_advice.py")
    assert run.report.count("torch.autocast") == 2


def test_an_nsight_export_gets_advice_on_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(FAULTS / "gpu" / "nsight_gets_no_precision_advice.py"))
    profile, _ = import_traces(["t.sqlite"])
    assert {item.code for item in profile.advice} == {"autocast", "tf32"}


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    monkeypatch.setattr(environment, "_CGROUP", str(tmp_path))
    assert environment.describe()["cpus"] == "1"
