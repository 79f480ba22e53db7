"""Our `KTMoEWrapper` keeps kt-kernel's contract, and agrees with kt-kernel where that is installed."""

import functools
import importlib.util
import subprocess
import sys

import gguf
import gguf_models
import numpy as np
import published
import pytest
import reference
import tiny_configs
import tiny_models
import torch
from paths import SUPPORT
from reference import assert_rows_close

import ktiree
from ktiree.integrations import kt_kernel, replace_kt_kernel_if_asked
from ktiree.integrations.kt_kernel import KTMoEWrapper
from ktiree.tables.targets import cpu_flags

SCHEMES = {"RAWINT4": published.compressed_tensors, "BF16": published.floats, "FP8": published.fp8, "LLAMAFILE": None}
OPTIONS = {"layer_idx": 3, "num_experts": 6, "num_experts_per_tok": 3, "hidden_size": 256, "moe_intermediate_size": 512}
OPTIONS |= {"gpu_experts_mask": None, "cpuinfer_threads": 2, "threadpool_count": 1, "chunked_prefill_size": 16}
X = torch.from_numpy(reference.normal(13, 256)).bfloat16()
IDS = torch.rand(13, 6, generator=torch.Generator().manual_seed(0)).argsort()[:, :3].int()
SHARES = torch.from_numpy(reference.routes(13, 6, 3)[1]).float()
MASK = torch.tensor([False, True, False, False, False, False])


def save(method, folder):
    folder.mkdir(exist_ok=True)
    if method != "LLAMAFILE":
        return published.save_layer(folder, SCHEMES[method], experts=6, intermediate=512)
    writer, stacks = gguf.GGUFWriter(folder / "experts.gguf", "qwen3moe"), []
    for seed, (name, type, shape) in enumerate(
        [("gate", "Q4_K", (512, 256)), ("up", "Q4_K", (512, 256)), ("down", "Q6_K", (256, 512))]
    ):
        data, values = published.gguf_blocks(type, 6, *shape, seed=seed)
        writer.add_tensor(f"blk.3.ffn_{name}_exps.weight", data, raw_dtype=gguf.GGMLQuantizationType[type])
        stacks.append(values)
    gguf_models.finish(writer)
    return stacks


def expected(values, ids=IDS):
    return reference.moe(X.float().numpy(), np.asarray(ids), SHARES.numpy(), *values)


def loaded(folder, expert_map=None, **options):
    wrapper = KTMoEWrapper(**OPTIONS | {"weight_path": str(folder)} | options)
    wrapper.load_weights(expert_map)
    return wrapper


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4", "glm5_next", "qwen3_5_moe", "minimax_m2"])
@pytest.mark.exhaustive(when=lambda family: family != "gpt_oss")
def test_the_experts_of_a_family(family, tmp_path):
    """Against transformers' own module, with the activation's constants passed as SGLang passes them."""
    model = tiny_models.random_model(tiny_configs.CONFIGS[family])
    experts = next(module for name, module in model.named_modules() if name.endswith("layers.1.mlp.experts"))
    config, x = model.config.get_text_config(), X[:, :96]
    sizes = {"hidden_size": 96, "moe_intermediate_size": getattr(config, "moe_intermediate_size", 64)}
    constants = {"swiglu_limit": getattr(config, "swiglu_limit", 0), "swiglu_alpha": 1.702 * (family == "gpt_oss")}
    folder = tiny_models.save(family, tmp_path)
    wrapper = loaded(folder, method="BF16", layer_idx=1, num_experts=len(experts.down_proj), **sizes, **constants)
    with torch.no_grad():
        wanted = experts(x.float(), IDS.long(), SHARES)
    assert_rows_close(wrapper.forward(x, IDS, SHARES).float().numpy(), wanted.numpy(), 0.01)


@pytest.mark.parametrize("method", SCHEMES)
def test_masks_maps_and_pools(method, tmp_path):
    values, slots = save(method, tmp_path), torch.tensor([5, 4, 0, 0, 1, 2])
    wrapper = loaded(tmp_path, slots, method=method, gpu_experts_mask=MASK, threadpool_count=2)
    x = X.clone()
    wrapper.submit_forward(x[None], IDS, SHARES, 0)
    x.zero_()
    y = wrapper.sync_forward(x, 0)
    assert y.dtype == torch.bfloat16
    assert_rows_close(y.float().numpy(), expected(values, torch.where(IDS == 1, -1, slots[IDS])), 0.03)
    wrapper.gpu_experts_mask.fill_(True)
    assert not wrapper.forward(X, IDS, SHARES, 0).any()


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.util.find_spec("kt_kernel") or "avx2" not in cpu_flags(), reason="needs kt-kernel, and AVX2 for it"
)
def test_kt_kernel_agrees(tmp_path):
    cases = []
    for method in SCHEMES:
        save(method, tmp_path / method)
        options = OPTIONS | {"weight_path": str(tmp_path / method), "method": method, "gpu_experts_mask": MASK}
        # kt-kernel ignores the map for GGUF, and its AVX2 kernel for FP8 is wrong with any but the identity.
        takes_map = method != "LLAMAFILE" and (method != "FP8" or "avx512_bf16" in cpu_flags())
        cases.append({"options": options, "map": torch.arange(6).roll(int(takes_map)), "inputs": (X, IDS, SHARES)})
    torch.save(cases, tmp_path / "cases")
    script = SUPPORT / "run_kt_kernel.py"
    subprocess.run([sys.executable, script, tmp_path / "cases", tmp_path / "results"], check=True, timeout=300)
    for case, theirs in zip(cases, torch.load(tmp_path / "results"), strict=True):
        (wrapper := KTMoEWrapper(**case["options"])).load_weights(case["map"])
        bound = 0.015 if "F" in wrapper.method[:2] else 0.04  # Each rounds its activations in its own way.
        assert_rows_close(wrapper.forward(X, IDS, SHARES, 0).float().numpy(), theirs.double().numpy(), bound)


@pytest.mark.parametrize(("method", "bound"), [("AMXINT4", 0.25), ("AMXINT8", 0.04)])
def test_the_default_methods_quantize(method, bound, tmp_path):
    values = save("BF16", tmp_path)
    wrapper = loaded(tmp_path, method=method, num_gpu_experts=2)
    assert wrapper.moe._gated.packings[0].layout.name == method[3:].lower()
    y = wrapper.forward(X, IDS, SHARES, 0)
    assert_rows_close(y.float().numpy(), expected(values, torch.where(IDS < 2, -1, IDS)), bound)
    wrapper.load_weights_from_tensors(*(torch.from_numpy(stack).bfloat16() for stack in values), torch.arange(6))
    wrapper.warm_up()
    assert torch.equal(wrapper.forward(X, IDS, SHARES, 0), y)


def test_deferred_experts_land_in_the_next_layer():
    values = [
        [reference.matrices(6, *shape, seed=layer) for shape in [(512, 256), (512, 256), (256, 512)]]
        for layer in range(3)
    ]
    layers = [
        KTMoEWrapper(**OPTIONS | {"layer_idx": index}, method="BF16", max_deferred_experts_per_token=2 * (index < 2))
        for index in range(3)
    ]
    for layer, stacks in zip(layers, values, strict=True):
        layer.load_weights_from_tensors(*stacks)
    x, ids, shares = X[:2], torch.tensor([[0, 1, 2], [3, 0, 4]]), torch.tensor([[0.2, 0.5, 0.3], [0.1, 0.8, 0.1]])
    now, later = np.array([[0, 1, -1], [-1, 0, -1]]), np.array([[-1, -1, 2], [3, -1, 4]])

    def part(layer, ids):
        return reference.moe(x.float().numpy(), np.asarray(ids), shares.numpy(), *values[layer])

    for _ in range(2):
        for layer, sum in zip(
            layers, [part(0, now), part(0, later) + part(1, now), part(1, later) + part(2, ids)], strict=True
        ):
            assert_rows_close(layer.forward(x, ids, shares, 0).float().numpy(), sum, 0.02)
    layers[0].forward(x, ids, shares, 0)
    with pytest.raises(ktiree.ArgumentError, match="deferred 2 tokens"):
        layers[1].forward(x[:1], ids[:1], shares[:1], 0)
    layers[0].forward(x, ids, shares, 0)
    KTMoEWrapper.clear_buffer_cache()
    assert_rows_close(layers[1].forward(x, ids, shares, 0).float().numpy(), part(1, now), 0.02)


def test_capture_sizes_are_remembered(monkeypatch):
    monkeypatch.setattr(KTMoEWrapper, "_capture_batch_sizes", [])
    KTMoEWrapper.set_capture_batch_sizes((1, 2, 4))
    KTMoEWrapper.get_capture_batch_sizes().clear()
    assert KTMoEWrapper.get_capture_batch_sizes() == [1, 2, 4]


@pytest.mark.parametrize("method", ["RAWINT4", "BF16"])
def test_export_to_addresses(method, tmp_path):
    save(method, tmp_path)
    wrapper, wanted = loaded(tmp_path, method=method, threadpool_count=2), published.gpu_buffers(tmp_path, 4, 4)
    names = ["w13", "w13_scale", "w2", "w2_scale"]
    buffers = [[torch.zeros(len(own.get(name, b"")) + 8, dtype=torch.uint8) for own in wanted] for name in names]
    wrapper.submit_write_weight_scale_to_buffer(4, 4, *([each.data_ptr() for each in row] for row in buffers))
    wrapper.sync_write_weight_scale_to_buffer()
    assert [[each.numpy().tobytes() for each in row] for row in buffers] == [
        [own.get(name, b"") + bytes(8) for own in wanted] for name in names
    ]
    for bad, message in [([0] * 4, "address"), ([torch.zeros(1)] * 4, "at least"), ([], "each of the 4 ranks")]:
        wrapper.submit_write_weight_scale_to_buffer(4, 4, bad, *buffers[1:])
        with pytest.raises(ktiree.ArgumentError, match=message):
            wrapper.sync_write_weight_scale_to_buffer()


@pytest.mark.parametrize(("method", "make"), [("NVFP4", published.nvfp4), ("MXFP8", published.mxfp8)])
def test_newer_methods_keep_the_checkpoints_format(tmp_path, method, make):
    values = published.save_layer(tmp_path, make, experts=6, intermediate=512)
    y = loaded(tmp_path, method=method, threadpool_count=2).forward(X, IDS, SHARES, None)
    reference.assert_rows_close(y.float().numpy(), expected(values), 0.03)


@pytest.mark.parametrize("method", ["MXFP4", "MXFP8"])
def test_mx_formats_are_exported_with_the_scales_that_sglang_expects(tmp_path, method):
    make = (
        functools.partial(published.mxfp4, names=("weight", "weight_scale")) if method == "MXFP4" else published.mxfp8
    )
    published.save_layer(tmp_path, make, experts=6, intermediate=512)
    wrapper, wanted = loaded(tmp_path, method=method, threadpool_count=2), published.gpu_buffers(tmp_path, 4, 2)
    assert [{name: each.tobytes() for name, each in own.items()} for own in wrapper.moe.export(4, 2)] == wanted
    for name in ("w13", "w13_scale", "w2", "w2_scale"):
        for own in wanted:
            own[name] = torch.tensor(list(own[name]), dtype=torch.uint8)
            if method == "MXFP4" and "scale" in name:
                own[name] = (2 ** (own[name].float() - 127)).bfloat16()
    lists = [[own[name] for own in wanted] for name in ("w13", "w13_scale", "w2", "w2_scale")]
    buffers = [list(map(torch.zeros_like, each)) for each in lists]
    wrapper.submit_write_weight_scale_to_buffer(2, 4, *buffers)
    wrapper.sync_write_weight_scale_to_buffer()
    torch.testing.assert_close(buffers, lists, rtol=0, atol=0)


def test_experts_as_mistral_names_them(tmp_path):
    values = published.save_layer(
        tmp_path, published.floats, experts=6, intermediate=512, block="layers.3", names=("w1", "w3", "w2")
    )
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert_rows_close(loaded(tmp_path, method="BF16").forward(X, IDS, SHARES).float().numpy(), expected(values), 0.02)


def test_a_folder_that_kt_kernel_converted(tmp_path):
    published.save({"blk.3.ffn_gate_exps.0.numa.0.weight": torch.zeros(8)}, tmp_path / "model.safetensors")
    (tmp_path / "older/_layer_3/_numa_0").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "older"):
        with pytest.raises(ktiree.CheckpointError, match=r"converted by kt-kernel.*original checkpoint"):
            loaded(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "SYCL_GPTQ_INT4"}, "method must be one of"),
        ({"mode": "sft"}, "mode must be one of inference"),
        ({"swiglu_alpha": -1.7}, "swiglu_alpha"),
        ({"metod": "BF16"}, "no argument metod"),
        ({"numa_nodes": [0, 0]}, "a node for each"),
        ({"gpu_experts_mask": MASK[1:]}, "must have shape"),
        ({"hidden_size": 128}, r"wrapper was made for \[6, 512, 128\]"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    save("BF16", tmp_path)
    with pytest.raises(ktiree.ArgumentError, match=message):
        loaded(tmp_path, **options)


def test_calls_out_of_order():
    wrapper = KTMoEWrapper(**OPTIONS)
    with pytest.raises(ktiree.Error, match="call load_weights first"):
        wrapper.forward(X, IDS, SHARES, 0)
    with pytest.raises(ktiree.Error, match="must follow submit_forward"):
        wrapper.sync_forward(X, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_cuda_stream(tmp_path):
    values, stream = save("BF16", tmp_path), torch.cuda.Stream()
    wrapper = loaded(tmp_path, method="BF16")
    with torch.cuda.stream(stream):
        inputs = [each.cuda() for each in (X / 2, IDS, SHARES)]
        torch.cuda._sleep(10**8)  # The wrapper must wait for what follows.
        y = wrapper.forward(inputs[0].mul_(2), *inputs[1:], stream.cuda_stream).float().cpu()
    assert_rows_close(y.numpy(), expected(values), 0.02)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = wrapper.forward(*inputs)
    graph.replay()
    assert torch.equal(replayed.float().cpu(), y)


def test_what_sglang_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "kt_kernel", None)
    replace_kt_kernel_if_asked()
    assert sys.modules["kt_kernel"] is None
    monkeypatch.setenv("KTIREE_SGLANG", "1")
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    replace_kt_kernel_if_asked()
    script = "import importlib.util; print(importlib.util.find_spec('kt_kernel').origin)"
    assert "ktiree/integrations" in subprocess.check_output([sys.executable, "-c", script], text=True)
    assert sys.modules["kt_kernel"] is kt_kernel
    assert kt_kernel.generate_gpu_experts_masks(torch.tensor([[1, 9], [5, 7]]), 3).tolist() == [
        [False, True],
        [True, True],
    ]
