"""Takes the place of `sglang.launch_server`, and runs a wheel's real `kt_ep_wrapper.py` in a spawned process.

Every other module of SGLang is a mock, and so are CUDA's streams. Its arguments are the file and a folder.
"""

import dataclasses
import importlib.machinery
import importlib.util
import multiprocessing
import sys
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import kt_kernel  # noqa: F401 (SGLang's scheduler imports it before any plug-in is loaded.)
import torch


class Routes(NamedTuple):
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    router_logits: None = None


class Dispatched(NamedTuple):
    hidden_states: torch.Tensor
    topk_output: Routes


@dataclasses.dataclass
class RunnerConfig:
    activation: str = "silu"
    routed_scaling_factor: float | None = None
    num_local_experts: int = 0


class Mocks:
    """Finds any module of SGLang."""

    def __init__(self, names):
        self._names = names

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("sglang.") else None

    def create_module(self, spec):
        return mock.MagicMock(**self._names)

    def exec_module(self, module):
        pass


def schedule(file, folder):
    x, ids, weights, slots = torch.load(folder / "inputs")
    metadata = types.SimpleNamespace(physical_to_logical_map_cpu=slots.expand(9, -1))
    names = {
        "FusedMoEMethodBase": object,
        "StandardCombineInput": types.SimpleNamespace,
        "TopKOutputChecker": types.SimpleNamespace(format_is_bypassed=lambda _: False),
        "get_compiler_backend": lambda: "eager",
        "get_global_expert_location_metadata": lambda: metadata,
        "get_parallel": lambda: types.SimpleNamespace(tp_rank=0),
        "get_tensor_model_parallel_rank": lambda: 0,
    }
    sys.meta_path.insert(0, Mocks(names))
    torch.compile = lambda **_: lambda function: function
    torch.Tensor.record_stream = lambda *_: None
    for name in ("Event", "Stream", "current_stream", "stream", "synchronize"):
        setattr(torch.cuda, name, mock.MagicMock())
    spec = importlib.util.spec_from_file_location("kt_ep_wrapper", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    # The first two experts are the GPU's, where they add a constant.
    fields = {field.name for field in dataclasses.fields(module.KTConfig)}
    on_gpu = {"num_gpu_experts": 2} if "num_gpu_experts" in fields else {"gpu_experts_mask": torch.arange(6) < 2}
    options = {"cpuinfer_threads": 2, "threadpool_count": 2, "chunked_prefill_size": 16, "method": "RAWINT4"}
    config = module.KTConfig(
        layer_idx=3, weight_path=str(folder), max_deferred_experts_per_token=None, **on_gpu, **options
    )
    gpu = mock.MagicMock(apply=lambda layer, given: types.SimpleNamespace(hidden_states=torch.full_like(x, 0.25)))
    layer = torch.nn.Linear(1, 1)
    vars(layer).update(top_k=3, intermediate_size_per_partition=512, moe_tp_size=1, num_experts=6)
    method = module.KTEPWrapperMethod(gpu, config)
    method.create_weights(layer, 6, x.shape[1], 512, x.dtype)
    method.create_moe_runner(layer, RunnerConfig())
    method.process_weights_after_loading(layer)
    torch.save(method.apply(layer, Dispatched(x, Routes(weights, ids))).hidden_states, folder / "result")
    print(type(method.wrapper).__module__)


if __name__ == "__main__":
    scheduler = multiprocessing.get_context("spawn").Process(target=schedule, args=(sys.argv[1], Path(sys.argv[3])))
    scheduler.start()
    scheduler.join()
    sys.exit(scheduler.exitcode)
