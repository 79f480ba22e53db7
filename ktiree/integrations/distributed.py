"""Expert parallelism across hosts, on `torch.distributed` with Gloo.

Ranks communicate in all-to-all rounds. In a round, each rank sends the rows of at most one layer, and runs its own
experts on the rows it receives. So ranks need not be at the same prompt or layer, and a finished rank serves the rest.
"""

import contextlib
import datetime
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ktiree.bundles.experts import LayerExperts, read_experts
from ktiree.bundles.origins import open_model
from ktiree.engine.cache_options import CacheOptions
from ktiree.engine.loading import load_model
from ktiree.engine.model import Model
from ktiree.errors import ArgumentError, Error
from ktiree.integrations.placement import ExpertPlacement
from ktiree.kvcache.manager import SMALL_STEP_TOKENS
from ktiree.ops import MoE, combine, dispatch
from ktiree.ops.moe import checked_routes, gated_of
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, aligned, empty
from ktiree.runtime.closing import Closing
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.utils import arguments
from ktiree.utils.files import content_hash

__all__ = ["ExpertGroup"]

_FINISHED = -1  # Sent in place of a layer index.
_REPORT_BYTES = 1024
_LOADING_TIME = datetime.timedelta(days=1)  # One rank may be packing weights while the others wait.


class ExpertGroup(Closing):
    """An expert-parallel group. Every rank must create it, load the same things in the same order, and close it.

    Args:
        timeout: How many seconds a rank waits for the others, except while they load.
        redundant: The number of extra expert replicas in each layer.
        loads: The `loads` of an earlier group, which decide how experts are replicated and placed.
    """

    def __init__(
        self,
        *,
        timeout: float = 300,
        redundant: int = 0,
        loads: Mapping[Any, Any] | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self._timeout = arguments.real("timeout", timeout, 0.01, 1e6)
        self._redundant, self._runtime = arguments.integer("redundant", redundant, 0), runtime
        if not isinstance(loads or {}, Mapping):
            raise ArgumentError("loads must map each layer to its experts' counts")
        # The keys are strings, as they are after a round trip through JSON.
        self._expected = {str(layer): arrays.as_array("loads", counts) for layer, counts in (loads or {}).items()}
        self._execution = execution_of(runtime)
        self._lock = self._execution.lock  # A separate lock would be taken in both orders with this one.
        self._layers: list[DistributedMoE] = []
        self._ended: str | None = None
        if not dist.is_initialized() and "RANK" not in os.environ:
            raise Error("this process is in no group; start it with torchrun, or call init_process_group first")
        with self._communicating():
            patience = datetime.timedelta(seconds=self._timeout)
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=max(patience, datetime.timedelta(minutes=5)))
            self._rounds, self._setup = (
                dist.new_group(backend="gloo", timeout=time) for time in (patience, _LOADING_TIME)
            )
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self._random = np.random.default_rng(self.rank)

    @property
    def loads(self) -> dict[int, list[int]]:
        """Returns each layer's route count per expert: for this rank, or for all ranks once the group is closed."""
        totals: dict[int, Any] = {}
        for each in self._layers:
            totals[each.layer] = totals.get(each.layer, 0) + each._placement.loads
        return {layer: counts.tolist() for layer, counts in totals.items()}

    def load(
        self,
        source: str | os.PathLike[str],
        *,
        weights: str | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: str = "f16",
        progress: bool = True,
    ) -> Model:
        """Loads a model like `ktiree.load`, but with only this rank's experts."""
        with self._loading():
            # All ranks must take the same steps, whatever memory each has.
            cache = CacheOptions(
                context=context,
                tokens=cache_tokens,
                dtype=cache_dtype,
                target=self._execution.target,
                step_tokens=SMALL_STEP_TOKENS,
            )
            shown = progress and self.rank == 0
            origin = open_model(source, weights, progress=shown)
            return load_model(origin, weights, cache, self._execution, shown, _GroupLoader(self))

    def moe(self, path: str | os.PathLike[str], layer: int, *, weights: str | None = None) -> "DistributedMoE":
        """Loads a layer like `MoE.from_checkpoint`, but with only this rank's experts."""
        with self._loading():
            joining = _GroupLoader(self)
            own = read_experts(path, layer, weights, self._execution, lambda count: joining.own_experts(layer, count))
            return joining.join(layer, own)

    def close(self) -> None:
        """Serves the other ranks until they have all closed."""
        with self._lock:
            if self._ended:
                return
            while self._round(None, empty((0, 0), np.float32), np.zeros(0, np.int64)) is not None:
                pass
            with self._communicating():
                for each in self._layers:
                    dist.all_reduce(torch.from_numpy(each._placement.loads), group=self._rounds)
            self._end("this group is closed")

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            self.close()
        else:
            with self._lock:  # Serving the others would hide the error until they finish.
                self._end("this group is closed")

    def _round(self, layer: "DistributedMoE | None", rows: Array, counts: Array) -> Array | None:
        """Sends `counts[i]` rows to physical expert i, and returns their results, or None if all ranks are done."""
        with self._lock, self._communicating():
            width = max((each._placement.width for each in self._layers), default=0)
            asked = np.zeros((self.ranks, 1 + width), np.int64)
            asked[:, 0] = _FINISHED if layer is None else self._layers.index(layer)
            by_rank = counts.reshape(self.ranks, len(counts) // self.ranks)
            asked[:, 1 : 1 + by_rank.shape[1]] = by_rank
            header = [asked.shape[1]] * self.ranks
            asking = self._exchange(asked, header, header).reshape(asked.shape)
            if (asking[:, 0] == _FINISHED).all():
                return None
            sent = (asked[:, 1:].sum(1) * rows.shape[1]).tolist()
            received = [
                0 if number == _FINISHED else int(sum(own)) * self._layers[number]._hidden for number, *own in asking
            ]
            inputs = np.split(values := self._exchange(rows, sent, received), np.cumsum(received)[:-1])
            # Ranks that are at the same layer share one pass over its weights.
            for number in set(asking[:, 0].tolist()) - {_FINISHED}:
                served, senders = self._layers[number], np.flatnonzero(asking[:, 0] == number)
                ids = np.concatenate([np.repeat(np.arange(width), asking[rank, 1:]) for rank in senders])
                x = np.concatenate([inputs[rank] for rank in senders]).reshape(len(ids), served._hidden)
                y = served._own(x, ids[:, None], np.ones((len(ids), 1), np.float32)).reshape(-1)
                for rank, part in zip(senders, np.split(y, np.cumsum(np.take(received, senders))[:-1]), strict=True):
                    inputs[rank][:] = part
            return self._exchange(values, received, sent).reshape(rows.shape)

    def _exchange(self, values: Array, sent: list[int], received: list[int]) -> Array:
        result = empty((sum(received),), values.dtype)
        source = torch.from_numpy(values.reshape(-1))
        dist.all_to_all_single(torch.from_numpy(result), source, received, sent, self._rounds)
        return result

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Compares what all ranks have loaded when the block ends, so that an error on one rank is raised on all."""
        with self._lock:
            before, failure = len(self._layers), None
            try:
                yield
            except Error as error:
                failure = error
            held = "#" + content_hash(repr([(each.layer, each._hidden, each._placement.held) for each in self._layers]))
            reports = self._gather(str(failure) if failure else held)
            if other := next(((rank, report) for rank, report in enumerate(reports) if report != held), None):
                del self._layers[before:]
                problem = "it has other layers, or places them otherwise" if other[1].startswith("#") else other[1]
                raise failure or Error(f"rank {other[0]} did not load the same as rank {self.rank}: {problem}")

    def _gather(self, text: str) -> list[str]:
        """Returns every rank's text. `all_gather_object` is avoided because it unpickles data from the network."""
        own = torch.tensor(list(text.encode(errors="replace")[:_REPORT_BYTES].ljust(_REPORT_BYTES)), dtype=torch.uint8)
        reports = [torch.empty_like(own) for _ in range(self.ranks)]
        with self._communicating():
            dist.all_gather(reports, own, self._setup)
        return [bytes(report.tolist()).decode(errors="replace").rstrip() for report in reports]

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        self._require_open()
        try:
            yield
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            self._end(f"another rank has died, or has not answered within {self._timeout:g} s ({reason})")
            raise Error(self._ended) from None
        except BaseException:
            self._end("this group was interrupted in the middle of an exchange")
            raise

    def _require_open(self) -> None:
        if self._ended:
            raise Error(self._ended)

    def _end(self, reason: str) -> None:
        if not self._ended:
            self._ended = reason
            for name in ("_rounds", "_setup"):  # Closing the connections notifies the other ranks at once.
                if group := vars(self).pop(name, None):
                    dist.destroy_process_group(group)


class DistributedMoE:
    """One layer's experts, spread over the ranks of a group."""

    def __init__(self, group: ExpertGroup, layer: int, placement: ExpertPlacement, own: MoE) -> None:
        self.layer, self._group, self._placement, self._own = layer, group, placement, own
        self._hidden = gated_of(own).packings[0].shape[-1]

    def __call__(self, x: Any, expert_ids: Any, expert_weights: Any) -> Any:
        """Applies the experts like `MoE`. Rows are sent in f32."""
        group, given = self._group, arrays.activations("x", x, "T", self._hidden)
        ids, weights = checked_routes(expert_ids, expert_weights, len(given))
        with group._lock:
            group._require_open()
            physical_ids = self._placement.route(aligned(ids, np.int64), group._random)
            rows, places, offsets = dispatch(
                aligned(given, np.float32), physical_ids, group.ranks * self._placement.width, runtime=group._runtime
            )
            results = group._round(self, rows, np.diff(offsets))
        return arrays.like(aligned(combine(results, places, weights, runtime=group._runtime), given.dtype), x)


class _GroupLoader:
    """Tells the model loader which experts this rank holds, and adds the loaded layers to the group."""

    def __init__(self, group: ExpertGroup) -> None:
        self._group = group
        self._placements: dict[int, ExpertPlacement] = {}

    def own_experts(self, layer: int, count: int) -> list[int]:
        group = self._group
        self._placements[layer] = ExpertPlacement(count, group.ranks, group._redundant, group._expected.get(str(layer)))
        return self._placements[layer].held[group.rank]

    def join(self, layer: int, own: LayerExperts) -> DistributedMoE:
        group = self._group
        moe = MoE(*own.weights, **own.options, runtime=group._runtime)
        group._layers.append(joined := DistributedMoE(group, layer, self._placements[layer], moe))
        return joined
