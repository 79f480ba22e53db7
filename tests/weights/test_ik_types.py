"""ik_llama.cpp's types are packed with the values that ik_llama.cpp gives them, and at about their size."""

import ik_types
import numpy as np
import pytest

import ktiree
from ktiree.runtime.runtime import execution_of
from ktiree.weights.gguf_types import gguf_matrix, unknown_type
from ktiree.weights.pack import plan_import
from ktiree.weights.weight import pack


@pytest.mark.parametrize("type", [*ik_types.PLAIN, *ik_types.INTERLEAVED])
def test_values_and_size(type):
    data, values = ik_types.written(type)
    weight = ktiree.Weight.from_gguf(np.tile(data, (2, 4, 1)), type)
    assert weight.format == type.lower().removesuffix("_r4").replace("kss", "ks")
    np.testing.assert_allclose(weight.dequantize(), np.tile(values, (2, 4, 1)), rtol=5e-7)
    assert weight.nbytes <= 1.12 * 8 * data.nbytes


@pytest.mark.parametrize("type", ik_types.INTERLEAVED)
def test_rows_from_the_middle_of_four(type):
    data, values = ik_types.written(type)
    plan = plan_import([gguf_matrix("data", data, type).rows(range(3, 6))], ())
    np.testing.assert_allclose(pack(plan, execution_of(None)).dequantize(), values[3:6], rtol=5e-7)


@pytest.mark.parametrize(
    ("rows", "row_bytes", "type", "message"),
    [
        (4, 136, "IQ4_KS", "a block of IQ4_KS has 136, after a row's scale of 4"),
        (4, 4, "IQ4_KS", "rows of 4 bytes"),
        (6, 140, "IQ4_KS_R4", "6 rows, but IQ4_KS_R4 interleaves them in fours"),
        (4, 72, "IQ2_KT", "scale that is NaN"),
    ],
)
def test_bad_data(rows, row_bytes, type, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        ktiree.Weight.from_gguf(np.full((rows, row_bytes), 255, np.uint8), type)


def test_other_types_are_named_with_advice():
    assert "Q4_K_R4, which is ik_llama.cpp's repacking of Q4_K; use the file in Q4_K" in unknown_type(212)
    assert "IQ1_S_R4, which ktiree does not read; choose another" in unknown_type(219)
    assert "gguf package" in unknown_type(60)
    assert "gguf package" not in unknown_type(600)
