"""Which GPU a name stands for, and GPUs that the user describes."""

import pytest
from msgspec import to_builtins

from kvconform.cases.loading import load_cases
from kvconform.errors import InputError
from kvconform.measuring.suite import Suite
from kvconform.models.hardware import HARDWARE, Hardware, hardware_named_in
from kvconform.options import Options
from kvconform.support.documents import schema
from kvconform.support.yaml_files import yaml_text
from samples import CHAT, TRICKY, write_case

L20 = {
    "name": "NVIDIA L20",
    "memory_gib": 44.5,
    "compute_capability": 8.9,
    "tflops_16_bit": 119.5,
    "tflops_8_bit": 239,
    "memory_gb_s": 864,
    "link_gb_s": 32,
}


@pytest.mark.parametrize("key", HARDWARE)
def test_each_gpu_is_found_by_its_product_label(key):
    assert hardware_named_in(HARDWARE[key].name.replace(" ", "-")) == key


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("nvidia-l4", "l4"),
        ("nvidia-tesla-a100", "a100-40gb"),
        ("nvidia-a100-80gb", "a100"),
        ("nvidia-h100-mega-80gb", "h100"),
        ("nvidia-h200-141gb", "h200"),
        ("nvidia-tesla-t4", "t4"),
        ("nvidia.com/h200", "h200"),
        ("AMD_Instinct_MI300X_OAM", "mi300x"),
        ("p5.48xlarge", "h100"),
        ("ml.p5en.48xlarge", "h200"),
        ("p4d.24xlarge", "a100-40gb"),
        ("p4de.24xlarge", "a100"),
        ("g5.xlarge", "a10g"),
        ("g6.12xlarge", "l4"),
        ("g6e.xlarge", "l40s"),
        ("a3-ultragpu-8g", "h200"),
        ("Standard_NC40ads_H100_v5", "h100-nvl"),
        ("Standard_ND96isr_H100_v5", "h100"),
    ],
)
def test_a_name_gives_exactly_its_gpu(text, key):
    assert hardware_named_in(text) == key


@pytest.mark.parametrize(
    "text",
    [
        *("NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", "nvidia.com/mig-3g.40gb", "NVIDIA-L4-SHARED", "g6f.xlarge"),
        *("NVIDIA-H200-NVL", "NVIDIA-H20-3e", "NVIDIA-GH200-480GB", "NVIDIA-GB300", "NVIDIA-H800"),
        *("NVIDIA-L40", "NVIDIA-A10", "NVIDIA-A100-PCIE-40GB", "g5g.xlarge", "AMD_Instinct_MI350X"),
        *("NVIDIA-RTX-PRO-6000-Blackwell-Workstation-Edition", "h100", "a100", "NVIDIA-H200 NVIDIA-L4"),
        *("amd.com/gpu", "nvidia.com/gpu", "rocm", "m5.xlarge", ""),
    ],
)
def test_a_similar_gpu_a_part_of_one_or_a_vendor_gives_none(text):
    assert hardware_named_in(text) is None


def test_an_l4_in_a_manifest_is_an_l4(tmp_path):
    engine = {"config": str(TRICKY / "deployments/manifests/small-gpu.yaml")}
    (case,) = load_cases([write_case(tmp_path, "c", CHAT, model="smollm2", engine=engine)])
    assert (case.deployment.hardware, case.deployment.gpu.memory_gib) == ("l4", pytest.approx(22, abs=0.1))


def test_the_schema_has_every_field_of_a_gpu():
    described = schema("case")["properties"]["engine"]["properties"]["hardware"]["then"]
    assert tuple(described["properties"]) == Hardware.__struct_fields__


@pytest.mark.parametrize("gpu", [L20, L20 | {"name": "AMD Instinct MI308X", "compute_capability": None}])
def test_init_keeps_a_described_gpu_in_its_cases(cli, tmp_path, gpu):
    (file := tmp_path / "gpu.yaml").write_text(yaml_text(gpu))
    result = cli("init", tmp_path / "cases", "--model=smollm2", f"--hardware={file}")
    assert (result.status, f"TP 1, on {gpu['name']}" in result.out) == (0, True), result.err
    assert "to 43.2 GiB on each GPU" in result.out  # 44.5, less 0.3 of weights and 1 of overhead
    file.unlink()
    assert to_builtins(load_cases([tmp_path / "cases/own-load.yaml"])[0].deployment.gpu) == gpu


def test_the_option_describes_the_gpu_of_cases_that_name_none(tmp_path):
    (tmp_path / "gpu.yaml").write_text(yaml_text(L20))
    write_case(tmp_path, "a", CHAT)
    write_case(tmp_path, "b", CHAT, engine={"hardware": "l4"})
    cases = Suite(Options(hardware="gpu.yaml"), tmp_path).cases
    assert [case.deployment.hardware_name for case in cases] == ["NVIDIA L20", "l4"]


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        (L20 | {"compute_capability": 89}, "compute_capability"),
        (L20 | {"memory_gib": 0}, "memory_gib"),
        (L20 | {"memory_gb": 48}, "memory_gb"),
        ({key: value for key, value in L20.items() if key != "link_gb_s"}, "link_gb_s"),
    ],
)
def test_a_wrong_description_is_refused_by_its_key(cli, tmp_path, gpu, cause):
    with pytest.raises(InputError, match=cause):
        load_cases([write_case(tmp_path, "c", CHAT, engine={"hardware": gpu})])
    (file := tmp_path / "gpu.yaml").write_text(yaml_text(gpu))
    result = cli("init", tmp_path / "new", f"--hardware={file}")
    assert (result.status, cause in result.err) == (2, True)


def test_an_unknown_gpu_is_refused_with_a_way_forward(cli, tmp_path):
    result = cli("init", tmp_path / "cases", "--hardware=v100")
    assert (result.status, "give a YAML file with its name, memory_gib" in result.err) == (2, True)
