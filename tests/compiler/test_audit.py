"""No x86 target holds an instruction above its level, and each does use its own."""

import platform

import pytest
from emulation import OUT_OF_REACH

from ktiree.tables.targets import TARGETS

if platform.machine() != "x86_64":
    pytest.skip("only an x86-64 wheel holds these modules", allow_module_level=True)

from build_tools.audit import target_features

OWN_FEATURES = {
    "amx": {"amx_tile", "amx_int8", "amx_bf16", "avx512_vnni"},
    "avx512-bf16": {"avx512_bf16", "avx512_vnni"},
    "avx512": {"avx512_vnni"},
    "avx512-base": {"avx512f", "avx512bw"},
    "avx2": {"avx2", "fma", "f16c"},
    "generic": set(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [each for each in TARGETS if each.architecture == "x86_64"], ids=lambda each: each.name
)
@pytest.mark.exhaustive(when=lambda target: target.name in OUT_OF_REACH)
def test_instructions(target):
    assert OWN_FEATURES[target.name] <= target_features(target) <= target.required_flags
