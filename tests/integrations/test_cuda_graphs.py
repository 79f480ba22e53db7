"""The wrapper in graphs that a stand-in for CUDA captures and replays on a native thread."""

import gc
import signal
import threading
import time

import pytest
import reference
import torch
from emulation.cuda import Stream

import ktiree
from ktiree.integrations.kt_kernel import KTMoEWrapper

EXPERTS, ROUTES, HIDDEN = 6, 3, 64


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return Stream(tmp_path_factory.mktemp("cuda"))


def model(name, deferred=(2, 1, 0), shards=1):
    layers = []
    for index, count in enumerate(deferred):
        sizes = index, EXPERTS, ROUTES, HIDDEN, 64, None, 2, shards
        layers.append(KTMoEWrapper(*sizes, weight_path=name, method="BF16", max_deferred_experts_per_token=count))
        layers[-1].load_weights_from_tensors(
            *(reference.matrices(EXPERTS, 64, 64, seed=3 * index + each) for each in range(3))
        )
    return layers


def inputs_for(tokens):
    return (
        torch.randn(tokens, HIDDEN).bfloat16(),
        torch.randint(-1, EXPERTS, (tokens, ROUTES)).int(),
        torch.rand(tokens, ROUTES),
    )


def step(layers, x, ids, weights, stream=None):
    """Each layer reads the last one's result, so a replay that ran ahead anywhere would show."""
    for layer in layers:
        layer.submit_forward(x, ids, weights, stream and stream.cuda_stream)
        x = layer.sync_forward(x, stream and stream.cuda_stream)
    return x


def captured(stream, layers, tokens):
    inputs = inputs_for(tokens)
    graph, result = stream.capture(lambda: step(layers, *inputs, stream))
    return graph, inputs, result


@pytest.mark.parametrize(("shards", "replays"), [(1, 10_000), (2, 500)])
def test_replays_give_the_bits_of_direct_calls(stream, shards, replays):
    torch.manual_seed(0)
    layers, twins = (model(f"{name}{shards}", shards=shards) for name in ("captured", "direct"))
    graphs = [captured(stream, layers, tokens) for tokens in (1, 2, 20)]
    for number in range(replays):
        graph, inputs, result = graphs[2 if number % 50 == 0 else int(torch.randint(2, ()))]
        for old, new in zip(inputs, inputs_for(len(result)), strict=True):
            old.copy_(new)
        if number % 100 == 0:  # SGLang moves experts, and has prompts run outside of graphs.
            for pair in zip(layers, twins, strict=True):
                for layer in pair:
                    layer.gpu_experts_mask.copy_(torch.arange(EXPERTS) == number // 100 % 7)
            assert torch.equal(step(layers, *inputs), step(twins, *inputs))
        stream.launch(graph)
        expected = step(twins, *inputs)
        stream.synchronize()
        assert torch.equal(result.view(torch.int16), expected.view(torch.int16)), number
    assert result.any()


def test_layers_share_buffers_unless_they_overlap(stream, monkeypatch):
    first, second = layers = model("overlapping", deferred=(0, 0))
    made, make = [], stream.driver.pinned_like
    monkeypatch.setattr(stream.driver, "pinned_like", lambda like: made.append(like) or make(like))
    captured(stream, layers, 7)
    assert len(made) == 4
    one, other = inputs_for(7), inputs_for(7)

    def overlapping():
        first.submit_forward(*one, stream)
        second.submit_forward(*other, stream)
        return second.sync_forward(other[0], stream), first.sync_forward(one[0], stream)

    graph, results = stream.capture(overlapping)
    stream.launch(graph)
    stream.synchronize()
    assert len(made) == 8
    assert torch.equal(results[0], second.forward(*other))
    assert torch.equal(results[1], first.forward(*one))


def test_the_stream_submits_without_the_gil_and_a_signal_does_not_end_its_wait(stream):
    (layer,), inputs = model("waiting", deferred=(0,)), inputs_for(3)
    expected, may_compute, compute = layer.forward(*inputs), threading.Event(), layer._loaded
    submitting, _ = stream.capture(lambda: layer.submit_forward(*inputs, stream))
    waiting, result = stream.capture(lambda: layer.sync_forward(inputs[0], stream))
    layer._loaded = lambda: may_compute.wait() and compute()
    stream.launch(submitting)
    stream.synchronize(holding_gil=True)
    stream.launch(waiting)
    former = signal.signal(signal.SIGUSR1, lambda *_: None)
    for _ in range(20):
        stream.signal(signal.SIGUSR1)
        time.sleep(0.001)
    may_compute.set()
    stream.synchronize()
    signal.signal(signal.SIGUSR1, former)
    assert torch.equal(result, expected)


def test_a_failure_gives_nan_and_is_logged_and_the_stream_goes_on(stream, caplog):
    layers = model("deleted")
    graph, inputs, result = captured(stream, layers, 2)
    with pytest.raises(ktiree.ArgumentError, match="hidden_states must have shape"):
        stream.capture(lambda: step(layers, inputs[0][:, 1:], *inputs[1:], stream))
    del layers[-1]
    gc.collect()
    stream.launch(graph)
    stream.synchronize()
    assert result.isnan().all()
    assert "wrapper has been deleted" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("shards", "replays"), [(1, 10_000), (2, 500)])
def test_replays_on_a_real_cuda_stream_give_the_bits_of_calls_on_the_cpu(shards, replays):
    torch.manual_seed(0)
    layers, twins = (model(f"{name}{shards}", shards=shards) for name in ("on the gpu", "on the cpu"))
    graphs = []
    for tokens in (1, 2, 20):
        inputs = [each.cuda() for each in inputs_for(tokens)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, inputs, step(layers, *inputs, torch.cuda.current_stream())))
    for number in range(replays):
        graph, inputs, result = graphs[2 if number % 50 == 0 else int(torch.randint(2, ()))]
        on_the_cpu = inputs_for(len(result))
        for old, new in zip(inputs, on_the_cpu, strict=True):
            old.copy_(new)
        expected = step(twins, *on_the_cpu)
        if number % 100 == 0:  # SGLang runs prompts outside of graphs.
            assert torch.equal(step(layers, *inputs, torch.cuda.current_stream()).cpu(), expected)
        graph.replay()
        assert torch.equal(result.cpu().view(torch.int16), expected.view(torch.int16)), number
    assert result.any()
