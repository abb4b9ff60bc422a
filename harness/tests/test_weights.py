"""The size of a model's weights, from a checkpoint's metadata or from what vLLM counted."""

import json
import math
import os
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvconform.deployments.deployment import Deployment
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.deployments.step_times import default_step_times
from kvconform.errors import InputError
from kvconform.flags.parsing import parse_flags
from kvconform.models import shape
from kvconform.models.checkpoint import Checkpoint, read_checkpoint
from kvconform.models.profiles import built_in_profiles, load_profile
from kvconform.models.quantization import quantization_of
from kvconform.models.weights import WeightSize, scale_to_checkpoint
from kvconform.support.directories import FIXTURES
from kvconform.support.yaml_files import yaml_text
from sized_models import profile_of

GIB = 2**30
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 1000}
ENDS = {"model.embed_tokens.weight": ("BF16", [1000, 64]), "lm_head.weight": ("BF16", [1000, 64])}
DENSE = {f"model.layers.{layer}.mlp.up_proj.weight": ("BF16", [256, 64]) for layer in range(2)}


def served(profile, flags=""):
    return resolve_deployment(Deployment(profile, flags=parse_flags(flags, None)), ExtraFlags())


@pytest.mark.parametrize(
    ("model", "billions", "active"),
    [
        ("qwen3-30b-a3b", 30.5, 3.3),
        ("gpt-oss-20b", 20.9, 3.6),
        ("gpt-oss-120b", 116.8, 5.1),
        ("deepseek-v3", 671, 37),
        ("nemotron-3-nano", 31.6, 3.2),
        ("llama4-maverick-text", 400, 17),
    ],
)
def test_the_parameters_are_those_of_the_model_cards(model, billions, active):
    """Some cards count the input embeddings as active, and some do not."""
    profile = profile_of(model)
    weights, share = (
        profile.weights,
        shape.experts_per_token(profile.config) / shape.expert_count(profile.config),
    )
    assert weights.total.parameters / 1e9 == pytest.approx(billions, rel=0.005)
    used = (weights.dense + weights.head).parameters + weights.experts.parameters * share
    assert used / 1e9 == pytest.approx(active, rel=0.1)


@pytest.mark.parametrize(
    ("model", "logged_gib"), [("qwen2.5-32b", 61.04), ("llama-3.1-8b", 15.0), ("qwen3-next-80b", 2 * 74.28)]
)
def test_the_bytes_are_what_real_servers_loaded(model, logged_gib):
    assert served(profile_of(model)).weights.total.bytes / GIB == pytest.approx(logged_gib, rel=0.003)


def test_scales_and_unquantized_modules_count():
    """gpt-oss-120b has MXFP4 only in its experts, with one byte of scale for 32 weights."""
    weights = profile_of("gpt-oss-120b").weights
    assert 8 * weights.experts.bytes / weights.experts.parameters == pytest.approx(4.25, abs=0.01)
    assert weights.dense.bytes == 2 * weights.dense.parameters


def test_a_flag_that_repeats_the_checkpoints_quantization_changes_nothing():
    profile = profile_of("qwen3-30b-w4a16")
    plain, flagged = served(profile), served(profile, "--quantization compressed-tensors")
    assert (flagged.weights, default_step_times(flagged)) == (plain.weights, default_step_times(plain))
    assert plain.weights.total.bytes / GIB == pytest.approx(15.5, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "dense_bits", "expert_bits", "head_bits"),
    [("", 16, 16, 16), ("-q fp8", 8, 8, 16), ("-q mxfp4", 16, 4.25, 16), ("--dtype float32", 32, 32, 32)],
)
def test_flags_change_how_a_16_bit_checkpoint_is_loaded(flags, dense_bits, expert_bits, head_bits):
    weights = served(load_profile("qwen30"), flags).weights
    bits = [8 * part.bytes / part.parameters for part in (weights.dense, weights.experts, weights.head)]
    assert bits == pytest.approx([dense_bits, expert_bits, head_bits])


@pytest.mark.parametrize(
    ("stated", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "mxfp4"}, 4.25),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, 4),
    ],
)
def test_the_bits_of_a_quantized_weight(stated, bits):
    assert quantization_of({"quantization_config": stated}, "fp8").bytes_for(8 * 1024) == bits * 1024


def test_every_profile_that_ships_has_its_weights():
    names = [*built_in_profiles(), *map(str, FIXTURES.glob("regressions/*.profile.yaml"))]
    assert [name for name in names if not load_profile(name).weights] == []


@pytest.mark.parametrize(("has_hash", "is_kept"), [(True, False), (False, True)])
def test_counted_weights_do_not_outlive_an_edit_of_the_config(tmp_path, has_hash, is_kept):
    document = load_profile("qwen30").as_document(tmp_path)
    document["config"] = document["config"] | {"num_hidden_layers": 94}
    if not has_hash:  # as when someone writes them by hand
        del document["weights"]["config_hash"]
    (path := tmp_path / "edited.profile.yaml").write_text(yaml_text(document))
    assert (load_profile(str(path)).weights is not None) == is_kept


def test_a_profile_without_weights_is_served_until_they_are_needed():
    deployment = served(replace(load_profile("qwen30"), weights=None))
    with pytest.raises(InputError, match="has no `weights`"):
        default_step_times(deployment)


def write_shard(path, tensors):
    """Write only the header of a safetensors file, since no more of it may be read."""
    entries = {
        name: {"dtype": dtype, "shape": size, "data_offsets": [0, 0]}
        for name, (dtype, size) in tensors.items()
    }
    header = json.dumps(entries | {"__metadata__": {"format": "pt"}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def weights_of_checkpoint(folder, tensors, **config):
    write_shard(folder / "model.safetensors", tensors)
    return read_checkpoint(str(folder), TINY | config).weights


def test_a_checkpoints_tensors_go_to_the_parts_that_read_them(tmp_path):
    tensors = {
        "model.layers.1.mlp.experts.0.up_proj.weight": ("BF16", [8, 64]),
        "model.layers.1.block_sparse_moe.input_linear.weight": ("BF16", [4, 2, 64]),
        "model.layers.1.mlp.shared_experts.up_proj.weight": ("BF16", [3, 64]),
        "model.layers.2.mlp.experts.0.up_proj.weight": ("BF16", [8, 64]),
        "mtp.fc.weight": ("BF16", [64, 128]),
        "visual.blocks.9.mlp.weight": ("BF16", [5, 64]),
    }
    weights = weights_of_checkpoint(tmp_path, ENDS | DENSE | tensors, num_experts=4)
    rows = [part.parameters / 64 for part in (weights.dense, weights.experts, weights.head, weights.other)]
    assert (rows, weights.expert_layers) == ([515, 16, 1000, 1005], 1)


@pytest.mark.parametrize("is_saved_twice", [False, True])
def test_tied_embeddings_count_once(tmp_path, is_saved_twice):
    ends = dict(list(ENDS.items())[: 1 + is_saved_twice])
    weights = weights_of_checkpoint(tmp_path, ends | DENSE, tie_word_embeddings=True)
    assert (weights.head, weights.other) == (WeightSize(64_000, 128_000), WeightSize())


@pytest.mark.parametrize(
    ("stated", "tensors", "size"),
    [
        (None, {"weight": ("F32", [256, 64])}, 32_768),
        (
            {"quant_method": "fp8"},
            {"weight": ("F8_E4M3", [256, 64]), "weight_scale_inv": ("F32", [2, 1])},
            16_392,
        ),
        (
            {"quant_method": "awq", "bits": 4},
            {"qweight": ("I32", [64, 32]), "qzeros": ("I32", [1, 32]), "scales": ("F16", [1, 256])},
            8192 + 128 + 512,
        ),
        ({"quant_algo": "NVFP4"}, {"weight": ("U8", [256, 32]), "weight_scale": ("F8_E4M3", [256, 4])}, 9216),
    ],
    ids=["float32", "fp8", "awq", "nvfp4"],
)
def test_a_matrix_has_the_same_parameters_in_any_format(tmp_path, stated, tensors, size):
    matrix = {f"model.layers.0.mlp.up_proj.{name}": tensor for name, tensor in tensors.items()}
    assert weights_of_checkpoint(tmp_path, ENDS | matrix, quantization_config=stated).dense == WeightSize(
        256 * 64, size
    )


def test_a_checkpoint_whose_experts_are_not_found_gives_no_weights(tmp_path):
    assert weights_of_checkpoint(tmp_path, ENDS | DENSE, num_experts=4) is None


@pytest.fixture
def sharded(tmp_path):
    shards = {"a.safetensors": ENDS, "b.safetensors": DENSE}
    for name, tensors in (shards | {"consolidated.safetensors": ENDS | DENSE}).items():
        write_shard(tmp_path / name, tensors)
    files = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    index = {"metadata": {"total_size": 321_536}, "weight_map": files}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def test_only_the_shards_in_the_index_count(sharded):
    count = sum(math.prod(size) for _, size in (ENDS | DENSE).values())
    assert read_checkpoint(str(sharded), TINY).weights.total == WeightSize(count, 2 * count)


@pytest.mark.parametrize(
    "content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x02\0\0\0\0\0\0\0[]"]
)
def test_without_one_header_only_the_total_of_the_index_is_known(sharded, content):
    (sharded / "b.safetensors").unlink()
    if content is not None:
        (sharded / "b.safetensors").write_bytes(content)
    assert read_checkpoint(str(sharded), TINY) == Checkpoint(total_bytes=321_536)


def test_only_the_headers_are_fetched_from_a_mirror_that_ignores_ranges(sharded, monkeypatch):
    class Mirror(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(sharded / path.rpartition("/")[2])

        def copyfile(self, source, output):
            with suppress(ConnectionError):
                super().copyfile(source, output)
                sent_whole.append(self.path.rpartition("/")[2])

    sent_whole = []
    os.truncate(sharded / "a.safetensors", GIB)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_url",
            lambda model, name: f"http://127.0.0.1:{server.server_port}/{model}/{name}",
        )
        found = read_checkpoint("org/model", TINY)
        server.shutdown()
    assert (found, "a.safetensors" in sent_whole) == (read_checkpoint(str(sharded), TINY), False)


def test_a_folder_without_a_checkpoint_gives_nothing(tmp_path):
    assert read_checkpoint(str(tmp_path), TINY) == Checkpoint()


def test_the_total_of_an_index_wins_unless_it_is_for_another_precision():
    counted = profile_of("qwen3-30b-w4a16").weights
    scaled = scale_to_checkpoint(counted, 17 * GIB).total
    assert (scaled.parameters, scaled.bytes) == (counted.total.parameters, pytest.approx(17 * GIB, abs=2))
    assert scale_to_checkpoint(counted, 57 * GIB) == counted
