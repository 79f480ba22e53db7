"""A drop-in replacement for kt-kernel's inference wrapper. docs/sglang.md lists the differences."""

import functools
import queue
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ktiree.errors import ArgumentError, Error
from ktiree.integrations import cuda, kt_weights, streams
from ktiree.integrations.deferral import Deferral, split_deferred
from ktiree.integrations.graphs import CapturedCall
from ktiree.integrations.kt_runtime import shared_runtime
from ktiree.ops import MoE
from ktiree.ops.moe import checked_routes, computed, gated_of, started
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array
from ktiree.runtime.runtime import execution_of
from ktiree.tables.activations import named_activation
from ktiree.utils import arguments
from ktiree.weights.quantize import quantize

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks"]

_TRAINING_OPTIONS = {
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "max_cache_depth",
    "group_size",
    "zero_point",
    "full_weight_grad",
}


def generate_gpu_experts_masks(activation_freq: torch.Tensor, num_gpu_experts: int) -> torch.Tensor:
    """Returns a mask of the `num_gpu_experts` most used experts in `activation_freq` [layers, experts]."""
    ranks = activation_freq.cpu().flatten().argsort(descending=True, stable=True).argsort()
    return (ranks < num_gpu_experts).reshape(activation_freq.shape)


class KTMoEWrapper:
    """One layer's experts. Layers with the same thread settings share a runtime and its task queue."""

    # Keyed by weight path and layer, so that a layer finds the previous layer's deferred experts.
    _layers: ClassVar["weakref.WeakValueDictionary[tuple[str, int], KTMoEWrapper]"] = weakref.WeakValueDictionary()
    _capture_batch_sizes: ClassVar[list[int]] = []

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: Any = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int | None = None,
        weight_path: str = "",
        chunked_prefill_size: int = 0,
        cpu_save: bool = False,
        max_deferred_experts_per_token: int | None = None,
        method: str = "AMXINT4",
        numa_nodes: Sequence[int] | None = None,
        mode: str = "inference",
        num_gpu_experts: int = 0,
        *,
        swiglu_limit: float = 0.0,
        swiglu_alpha: float = 0.0,
        **training_options: Any,
    ) -> None:
        arguments.choice("mode", mode, ["inference"])
        if unknown := sorted(training_options.keys() - _TRAINING_OPTIONS):
            raise ArgumentError(f"KTMoEWrapper has no argument {unknown[0]}")
        self.swiglu_alpha = arguments.real("swiglu_alpha", swiglu_alpha or 0, 0)
        if cpu_save:
            warnings.warn("cpu_save writes nothing here; `ktiree bundle` saves converted weights", stacklevel=2)
        self.layer_idx = arguments.integer("layer_idx", layer_idx, 0)
        self.num_experts = arguments.integer("num_experts", num_experts, 1)
        self.num_experts_per_tok = arguments.integer("num_experts_per_tok", num_experts_per_tok, 1, num_experts)
        self.hidden_size = arguments.integer("hidden_size", hidden_size, 1)
        self.moe_intermediate_size = arguments.integer("moe_intermediate_size", moe_intermediate_size, 1)
        self.max_deferred_experts_per_token = arguments.integer(
            "max_deferred_experts_per_token", max_deferred_experts_per_token or 0, 0
        )
        self.weight_path, self.chunked_prefill_size, self.method = weight_path, chunked_prefill_size, method
        self.swiglu_limit = arguments.real("swiglu_limit", swiglu_limit or 0, 0)
        self._format = kt_weights.format_of(method)

        # SGLang updates the mask in place as it moves experts. Older callers pass a count instead.
        if isinstance(gpu_experts_mask, int) or gpu_experts_mask is None:
            count = arguments.integer("num_gpu_experts", gpu_experts_mask or num_gpu_experts, 0, num_experts)
            gpu_experts_mask = np.arange(num_experts) < count
        given = torch.as_tensor(gpu_experts_mask, device="cpu")
        self.gpu_experts_mask = arrays.with_shape("gpu_experts_mask", given, (num_experts,)).to(torch.bool, copy=True)
        self.num_gpu_experts = int(self.gpu_experts_mask.sum())

        if numa_nodes is not None and threadpool_count not in (None, len(numa_nodes)):
            raise ArgumentError(f"numa_nodes must list a node for each of the {threadpool_count} thread pools")
        nodes = None if numa_nodes is None else tuple(numa_nodes)
        self.cpu_infer = shared_runtime(cpuinfer_threads, threadpool_count, nodes)
        self.moe: MoE | None = None
        self._queue = execution_of(self.cpu_infer).queue
        self._submitted: Callable[[], torch.Tensor] | CapturedCall | None = None
        self._deferral = Deferral()
        self._key_before = str(weight_path), self.layer_idx - 1
        self._exports: list[Future[Any]] = []
        self._layers[str(weight_path), self.layer_idx] = self

    def load_weights(self, physical_to_logical_map_cpu: Any = None) -> None:
        """Loads the experts from `weight_path`, which is an original checkpoint, GGUF files or a bundle."""
        kt_weights.refuse_converted(Path(self.weight_path))
        options = self._options(physical_to_logical_map_cpu)
        self._adopt(MoE.from_checkpoint(self.weight_path, self.layer_idx, weights=self._format, **options))

    def load_weights_from_tensors(
        self, gate_proj: Any, up_proj: Any, down_proj: Any, physical_to_logical_map_cpu: Any = None
    ) -> None:
        """Packs float tensors [E, I, H], [E, I, H] and [E, H, I], which may be freed afterwards."""
        if not (format := self._format or ("bf16" if self.method == "BF16" else None)):
            raise ArgumentError(f"{self.method} cannot be made from floats; call load_weights, or use AMXINT4")
        stacks = map(torch.as_tensor, (gate_proj, up_proj, down_proj))
        packed = [quantize(stack.cpu(), format, runtime=self.cpu_infer) for stack in stacks]
        self._adopt(MoE(*packed, **self._options(physical_to_logical_map_cpu)))

    def submit_forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: Any = None
    ) -> None:
        """Starts the layer and returns at once. The inputs are copied. A capturing stream records it in its graph."""
        inputs, device = self._flattened(hidden_states, topk_ids, topk_weights), hidden_states.device
        if (driver := cuda.driver_for(device)) is None:
            self._submitted = self._start(*self._checked(inputs))
            return
        stream = streams.handle_of(device, cuda_stream)
        if driver.is_capturing(stream):
            self._checked([torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in inputs])
            with streams.on_stream(device, stream):
                self._submitted = CapturedCall(driver, stream, inputs, self._compute)
        else:
            copies, wait_for_copies = streams.fetch(inputs, stream)
            self._submitted = self._submit(self._checked(copies), wait_for_copies)

    def sync_forward(self, hidden_states: torch.Tensor, cuda_stream: Any = None) -> torch.Tensor:
        """Returns the result [T, H] on the device of `hidden_states`. Deferred experts are added in the next layer."""
        submitted, self._submitted, device = self._submitted, None, hidden_states.device
        if submitted is None:
            raise Error("sync_forward must follow submit_forward")
        if isinstance(submitted, CapturedCall):
            with streams.on_stream(device, cuda_stream):
                return submitted.capture_wait(device, streams.handle_of(device, cuda_stream))
        result = submitted()
        return result if cuda.driver_for(device) is None else streams.deliver(result, device, cuda_stream)

    def forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: Any = None
    ) -> torch.Tensor:
        inputs = self._flattened(hidden_states, topk_ids, topk_weights)
        if self._is_independent and cuda.driver_for(hidden_states.device) is None:  # Saves waking the queue.
            return arrays.like(computed(self._loaded(), *self._checked(inputs)), hidden_states)
        self.submit_forward(hidden_states, topk_ids, topk_weights, cuda_stream)
        return self.sync_forward(hidden_states, cuda_stream)

    def select_deferred_experts(
        self, expert_ids: torch.Tensor, expert_scores: torch.Tensor, protected_k: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the immediate and the deferred ids. An expert in any token's top `protected_k` is immediate."""
        ids, scores = (each.detach().cpu() for each in (expert_ids.long(), expert_scores.double()))
        now, later = map(torch.from_numpy, split_deferred(ids.numpy(), scores.numpy(), protected_k))
        return now.to(expert_ids.device), later.to(expert_ids.device)

    def submit_write_weight_scale_to_buffer(
        self,
        gpu_tp_count: int,
        expert_id: int,
        w13_weight_ptrs: Any,
        w13_scale_ptrs: Any,
        w2_weight_ptrs: Any,
        w2_scale_ptrs: Any,
    ) -> None:
        """Queues an expert's export. Each list has a host buffer per rank: a tensor, or an address (size unchecked)."""
        moe = self._loaded()
        lists = {"w13": w13_weight_ptrs, "w13_scale": w13_scale_ptrs, "w2": w2_weight_ptrs, "w2_scale": w2_scale_ptrs}
        write = functools.partial(kt_weights.write_expert, moe, self.method, expert_id, gpu_tp_count, lists)
        self._exports.append(self._queue.submit(write))

    def sync_write_weight_scale_to_buffer(self) -> None:
        exports, self._exports = self._exports, []
        for failure in [future.exception() for future in exports]:
            if failure:
                raise failure

    def warm_up(self) -> None:
        self._loaded().warm_up()

    @classmethod
    def set_capture_batch_sizes(cls, capture_bs: Sequence[int]) -> None:
        """Stores the sizes without using them. A batch size gets its buffers when it is first captured."""
        cls._capture_batch_sizes[:] = capture_bs

    @classmethod
    def get_capture_batch_sizes(cls) -> list[int]:
        return list(cls._capture_batch_sizes)

    @classmethod
    def clear_buffer_cache(cls) -> None:
        """Drops the layers' deferred results. Graph buffers are kept, since the graphs may still be replayed."""
        for layer in list(cls._layers.values()):
            layer._deferral.take()

    @property
    def _before(self) -> "KTMoEWrapper | None":
        return self._layers.get(self._key_before)

    @property
    def _is_independent(self) -> bool:
        """Tells whether neither this layer nor the previous one defers experts, so that call order does not matter."""
        before = self._before
        return not (self.max_deferred_experts_per_token or (before and before.max_deferred_experts_per_token))

    def _flattened(self, *inputs: Any) -> list[torch.Tensor]:
        self._loaded()
        for each in inputs:
            if not (isinstance(each, torch.Tensor) and each.ndim):
                raise ArgumentError("hidden_states, topk_ids and topk_weights must be torch tensors")
        return [each if each.ndim == 2 else each.reshape(-1, each.shape[-1]) for each in inputs]

    def _checked(self, inputs: Sequence[torch.Tensor]) -> tuple[Array, Array, Array]:
        """Checks the shapes and types of CPU tensors, which may not be filled yet, and returns NumPy views."""
        x = arrays.activations("hidden_states", inputs[0], "T", self.hidden_size)
        weights = arrays.as_array("topk_weights", inputs[2])
        return x, checked_routes(inputs[1], weights, len(x))[0], weights

    def _start(self, x: Array, ids: Array, weights: Array) -> Callable[[], torch.Tensor]:
        """Starts the workers from this thread if it can, which saves waking the queue's and being woken by it."""
        if not (self._is_independent and (finish := started(self._loaded(), x, ids, weights))):
            return self._submit([x.copy(), ids.copy(), weights.copy()], None)
        tensor = arrays.as_tensor(values := np.empty(x.shape, x.dtype))  # While the workers wake.

        def result() -> torch.Tensor:
            values[...] = finish()
            return tensor

        return result

    def _submit(
        self, inputs: Sequence[Array], wait_for_copies: Callable[[], None] | None
    ) -> Callable[[], torch.Tensor]:
        """Queues the layer, and returns a function that waits for its result."""
        outcome = queue.SimpleQueue[Array | BaseException]()

        def task() -> None:
            try:
                if wait_for_copies:
                    wait_for_copies()
                self._compute(inputs[0], inputs[1], inputs[2], outcome.put)
            except BaseException as error:
                outcome.put(error)

        def result() -> torch.Tensor:
            if isinstance(first := outcome.get(), BaseException):
                raise first
            return arrays.as_tensor(first)

        self._queue.submit(task)
        return result

    def _compute(self, x: Array, ids: Array, weights: Array, deliver: Callable[[Array], None]) -> None:
        before, deferred = self._before, self.max_deferred_experts_per_token
        earlier = before._deferral.take() if before else None
        protected = self.num_experts_per_tok - deferred if deferred else None
        self._deferral.run(self._loaded(), (x, ids, weights), earlier, protected, deliver)

    def _options(self, expert_map: Any) -> dict[str, Any]:
        if expert_map is not None:
            on_cpu = torch.as_tensor(expert_map, device="cpu")
            expert_map = arrays.integers("physical_to_logical_map", on_cpu, self.num_experts)
        activation: dict[str, Any] = {"swiglu_limit": self.swiglu_limit or None}
        if self.swiglu_alpha:
            activation = named_activation("swiglu_oai", self.swiglu_limit, self.swiglu_alpha).options
        return dict(activation, runtime=self.cpu_infer, expert_map=expert_map, gpu_experts_mask=self.gpu_experts_mask)

    def _adopt(self, moe: MoE) -> None:
        expected = self.num_experts, self.moe_intermediate_size, self.hidden_size
        if (found := gated_of(moe).packings[0].shape) != expected:
            raise ArgumentError(f"the gate weights are {list(found)}, but the wrapper was made for {list(expected)}")
        self.moe = moe

    def _loaded(self) -> MoE:
        if self.moe is None:
            raise Error(f"layer {self.layer_idx} has no weights yet; call load_weights first")
        return self.moe
