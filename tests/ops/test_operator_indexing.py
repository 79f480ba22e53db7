"""Users' operators stay inside their tensors whatever the indices are, and order equal values as specified."""

import numpy as np
import pytest
from operator_cases import FLOATS, TYPES, Case, assert_exact
from sources import function

import ktiree
from ktiree import Operator


def counting(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)) + 1).reshape(shape).astype(dtype)


def wild_indices(shape, dtype):
    """Returns small indices, some repeated and some out of range, among the extremes of the type."""
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    choices = [each for each in (-1, *range(6), 2**32 + 1, info.min, info.max) if info.min <= each <= info.max]
    return np.array(choices + [0, 1] * 4, dtype)[rng.integers(len(choices) + 8, size=shape)]


class Windows:
    """The dimension numbers that a gather and the matching scatter share, and what they mean."""

    def __init__(self, operand, indices, lengths, *, indexed, dropped=(), window=(), vector=None, batching=None):
        self.operand, self.indices, self.lengths = operand, indices, lengths
        self.indexed, self.dropped, self.window = list(indexed), list(dropped), list(window)
        self.vector, self.batching = len(indices) - 1 if vector is None else vector, batching or {}
        self.kept = [axis for axis in range(len(operand)) if axis not in [*dropped, *self.batching]]
        self.shape = [size for axis, size in enumerate(indices) if axis != self.vector]
        for axis, place in zip(self.kept, window, strict=True):
            self.shape.insert(place, lengths[axis])

    def places(self, indices, *, clamp):
        """Yields each position in the windows, with its position in the operand."""
        for position in np.ndindex(*self.shape):
            batch = [each for axis, each in enumerate(position) if axis not in self.window]
            batch.insert(self.vector, slice(None))
            starts = np.atleast_1d(indices[tuple(batch[: indices.ndim])]).tolist()
            place = [0] * len(self.operand)
            for axis, start in zip(self.indexed, starts, strict=True):
                place[axis] = min(max(start, 0), self.operand[axis] - self.lengths[axis]) if clamp else start
            for axis, own in self.batching.items():
                place[axis] = batch[own]
            for axis, own in zip(self.kept, self.window, strict=True):
                place[axis] += position[own]
            yield position, tuple(place)

    def numbers(self, *names):
        fields = self.window, self.dropped, list(self.batching), list(self.batching.values()), self.indexed
        listed = [f"{name} = {value}" for name, value in zip(names, fields, strict=True)]
        return ", ".join([*listed, f"index_vector_dim = {self.vector}"])

    def gather(self, index_type, element, is_dynamic):
        source, indices = counting(*self.operand, dtype=element), wild_indices(self.indices, index_type)
        expected = np.empty(self.shape, element)
        for position, place in self.places(indices, clamp=True):
            expected[position] = source[place]
        numbers = self.numbers(
            *("offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims"),
            "start_index_map",
        )
        body = f"""%y = "stablehlo.gather"(%a, %b) {{dimension_numbers = #stablehlo.gather<{numbers}>,
            slice_sizes = array<i64: {str(self.lengths)[1:-1]}>}} : (!a, !b) -> !y"""
        return Case(body, [source, indices], [expected], is_dynamic)

    def scatter(self, index_type, element, is_dynamic):
        source, indices = counting(*self.operand, dtype=element), wild_indices(self.indices, index_type)
        updates, expected = counting(*self.shape, dtype=element), source.astype(np.int64)
        for position, place in self.places(indices, clamp=False):
            if all(0 <= each < size for each, size in zip(place, self.operand, strict=True)):
                expected[place] -= int(updates[position])
        numbers = self.numbers(
            *("update_window_dims", "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims"),
            "scatter_dims_to_operand_dims",
        )
        body = f"""%y = "stablehlo.scatter"(%a, %b, %c) ({{
            ^bb0(%old: tensor<!ea>, %update: tensor<!ea>):
              %new = stablehlo.subtract %old, %update : tensor<!ea>
              stablehlo.return %new : tensor<!ea>
            }}) {{scatter_dimension_numbers = #stablehlo.scatter<{numbers}>}} : (!a, !b, !c) -> !y"""
        return Case(body, [source, indices, updates], [expected.astype(element)], is_dynamic)


WINDOWS = [
    Windows((4, 8), (40, 1), [1, 8], indexed=[0], dropped=[0], window=[1]),  # Whole rows.
    Windows((3, 4), (40, 2), [1, 1], indexed=[0, 1], dropped=[0, 1]),  # Single values.
    Windows((3, 4, 5), (2, 5, 4), [1, 2, 3], indexed=[1, 0], dropped=[0], window=[0, 3], vector=0),
    Windows((3, 5, 2), (9, 3), [1, 1, 2], indexed=[1], dropped=[1], window=[2], vector=2, batching={0: 1}),
    Windows((2, 4), (1,), [2, 3], indexed=[1], window=[0, 1]),  # One window, which reaches past the end.
    Windows((4, 3), (0, 1), [1, 3], indexed=[0], dropped=[0], window=[1]),  # No indices.
]


@pytest.mark.parametrize("kind", [Windows.gather, Windows.scatter])
@pytest.mark.parametrize(
    ("index_type", "element", "is_dynamic"),
    [
        (np.int64, np.float32, False),
        (np.uint8, np.uint16, True),
        pytest.param(np.int32, np.float32, True, marks=pytest.mark.exhaustive),
        pytest.param(np.uint64, np.float64, False, marks=pytest.mark.exhaustive),
        pytest.param(np.int8, np.uint8, False, marks=pytest.mark.exhaustive),
    ],
)
def test_gather_clamps_and_scatter_drops(kind, index_type, element, is_dynamic):
    assert_exact([kind(each, index_type, element, is_dynamic) for each in WINDOWS])


def test_slices_and_reads_are_clamped():
    x, part = counting(6), -counting(2)
    cases = []
    for start, first in [(np.int32(-9), 0), (np.int64(2**32), 4), (np.uint8(200), 4), (np.uint64(2**64 - 1), 4)]:
        body = """%y = stablehlo.dynamic_slice %a, %c, sizes = [2] : (!a, !c) -> !y
            %z = stablehlo.dynamic_update_slice %a, %b, %c : (!a, !b, !c) -> !z"""
        updated = np.concatenate([x[:first], part, x[first + 2 :]])
        cases.append(Case(body, [x, part, np.array(start)], [x[first : first + 2], updated]))
    indices = wild_indices(40, np.int64)
    lookup = """%y = linalg.map ins(%b : !b) outs(%c : !c) (%id: i64, %unused: f32) {
          %place = arith.index_cast %id : i64 to index
          %value = tensor.extract %a[%place] : !a
          linalg.yield %value : f32
        }"""
    cases += [Case(lookup, [x, indices, counting(40)], [x[indices.clip(0, 5)]], each) for each in (False, True)]
    padding = "%y = stablehlo.dynamic_pad %a, %b, %c, %d, %e : (!a, !b, !c, !d, !e) -> !y"
    amounts = np.int32([[-1], [2], [1]])
    cases.append(Case(padding, [x[:3], np.array(9, np.float32), *amounts], [np.float32([9, 2, 9, 3, 9, 9])]))
    assert_exact(cases)


def test_indices_on_the_host_are_checked():
    operator = Operator.compile(
        function(
            "%x: tensor<6xf32>, %read: index, %write: index, %start: index",
            "tensor<2xf32>",
            "%value = tensor.extract %x[%read] : tensor<6xf32>",
            "%changed = tensor.insert %value into %x[%write] : tensor<6xf32>",
            "%y = tensor.extract_slice %changed[%start] [2] [1] : tensor<6xf32> to tensor<2xf32>",
            "return %y : tensor<2xf32>",
        )
    )
    assert operator(counting(6), 0, 5, 4).tolist() == [5, 1]
    for places, line in [((6, 0, 0), 2), ((-1, 0, 0), 2), ((0, 2**40, 0), 3), ((0, 0, 5), 4)]:
        with pytest.raises(ktiree.ArgumentError, match=f"in line {line}"):
            operator(counting(6), *places)


def test_select_and_scatter_prefers_the_first():
    def pooling_gradient(x, size, stride, padding, expected):
        body = f"""%y = "stablehlo.select_and_scatter"(%a, %b, %c) ({{
            ^bb0(%first: !c, %second: !c):
              %keeps = stablehlo.compare GE, %first, %second : (!c, !c) -> tensor<i1>
              stablehlo.return %keeps : tensor<i1>
            }}, {{
            ^bb0(%old: !c, %update: !c):
              %new = stablehlo.add %old, %update : !c
              stablehlo.return %new : !c
            }}) {{window_dimensions = array<i64: {size}>, window_strides = array<i64: {stride}>,
                padding = dense<{padding}> : tensor<1x2xi64>}} : (!a, !b, !c) -> !y"""
        return Case(body, [np.float32(x), np.float32([1, 10, 100]), np.zeros((), np.float32)], [np.float32(expected)])

    apart = pooling_gradient([5, 5, 1, 2, -3, -3], 2, 2, 0, [1, 0, 0, 10, 100, 0])
    assert_exact([apart, pooling_gradient([-2, -1, -1], 3, 1, 1, [0, 111, 0])])


def with_ties(element):
    """Returns rows full of ties, with the extremes of the type."""
    dtype = TYPES[element]
    if element in FLOATS:
        choices = [-np.inf, -2, 0, 1, np.inf, np.nan]
    else:
        choices = [0, 1] if element == "i1" else [np.iinfo(dtype).min, 0, 1, 2, np.iinfo(dtype).max]
    return np.array(choices, dtype)[np.random.default_rng(0).integers(len(choices), size=(5, 11))]


def top_k_case(element, count, is_dynamic):
    x = with_ties(element)
    ranks = np.unique(x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)  # NaN is the largest.
    best = np.argsort(-ranks, stable=True)[:, :count]
    body = f"%y, %z = chlo.top_k(%a, k = {count}) : !a -> (!y, !z)"
    return Case(body, [x], [np.take_along_axis(x, best, 1), best.astype(np.int32)], is_dynamic)


@pytest.mark.parametrize("elements", [["i32", "ui8", "f32"], pytest.param(list(TYPES), marks=pytest.mark.exhaustive)])
def test_top_k_prefers_the_lower_index(elements):
    assert_exact([top_k_case(each, *rest) for each in elements for rest in [(3, False), (11, True)]])


def test_top_k_of_a_vocabulary():
    x = np.float32(np.arange(300_000) % 1000).reshape(2, -1)
    expected = [np.full((2, 3), 999, np.float32), np.int32([[999, 1999, 2999]] * 2)]
    assert_exact([Case("%y, %z = chlo.top_k(%a, k = 3) : !a -> (!y, !z)", [x], expected)])


def sort_case(element, direction, axis):
    """Slices the sorted values and their indices, as a top-k that is written by hand does."""
    x = with_ties(element)
    order = np.argsort(x.astype(np.float64) * (1 if direction == "LT" else -1), axis, stable=True)
    body = f"""%places = stablehlo.iota dim = 1 : tensor<5x11xi32>
        %sorted:2 = "stablehlo.sort"(%a, %places) ({{
        ^bb0(%left: tensor<!ea>, %right: tensor<!ea>, %i: tensor<i32>, %j: tensor<i32>):
          %is_before = stablehlo.compare {direction}, %left, %right : (tensor<!ea>, tensor<!ea>) -> tensor<i1>
          stablehlo.return %is_before : tensor<i1>
        }}) {{dimension = {axis} : i64, is_stable = true}} : (!a, tensor<5x11xi32>) -> (!a, tensor<5x11xi32>)
        %y = stablehlo.slice %sorted#0 [0:5, 2:9] : (!a) -> !y
        %z = stablehlo.slice %sorted#1 [0:5, 2:9] : (tensor<5x11xi32>) -> !z"""
    places = np.indices(x.shape, np.int32)[1]
    return Case(body, [x], [np.take_along_axis(each, order, axis % 2)[:, 2:9] for each in (x, places)])


def test_sort_is_stable():
    assert_exact(
        [sort_case("i32", "LT", 1), sort_case("i32", "GT", 1), sort_case("ui8", "GT", 0), sort_case("i1", "LT", -1)]
    )
