"""Choosing a target and threads, on mocked machines, and handing out cache blocks."""

import platform

import pytest

import ktiree
from ktiree.tables import targets

HASWELL = "sse4_2 avx avx2 fma f16c bmi1 bmi2 movbe abm"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"
SAPPHIRE_RAPIDS = f"{SKYLAKE} avx512_vnni avx512_bf16 avx512vbmi amx_tile amx_int8 amx_bf16"


@pytest.fixture
def pretend_cpu(monkeypatch):
    def pretend(flags, machine="x86_64", refusal=None):
        monkeypatch.setattr(targets, "_request_tiles", lambda: refusal)
        monkeypatch.delenv("KTIREE_TARGET", raising=False)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(targets, "cpu_flags", lambda: set(flags.split()))

    return pretend


@pytest.mark.parametrize(
    ("flags", "name", "reason"),
    [
        ("sse4_2 avx", "generic", "avx2"),
        (HASWELL, "avx2", "avx512f"),
        (SKYLAKE, "avx512-base", "lacks avx512_vnni,"),
        (f"{SKYLAKE} avx512_vnni", "avx512", "lacks avx512_bf16,"),
        (f"{SKYLAKE} avx512_vnni avx512_bf16 avx512vbmi", "avx512-bf16", "lacks amx_bf16,"),
        (SAPPHIRE_RAPIDS, "amx", "the best"),
    ],
)
def test_the_best_legal_target_is_chosen(pretend_cpu, flags, name, reason):
    pretend_cpu(flags)
    target, why = targets.choose_target()
    assert target.name == name
    assert reason in why


def test_amx_without_permission(pretend_cpu):
    pretend_cpu(SAPPHIRE_RAPIDS, refusal="Operation not permitted")
    target, why = targets.choose_target()
    assert (target.name, why) == ("avx512-bf16", "Linux refuses tiles (Operation not permitted), which amx needs")
    with pytest.raises(ktiree.ArgumentError, match=r"Linux refuses tiles.*use one of: avx512-bf16"):
        ktiree.Runtime(target="amx")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has this system call")
def test_linux_grants_tiles_only_on_a_cpu_that_has_them():
    assert "amx_tile" in targets.cpu_flags() or targets._request_tiles()


def test_other_architectures(pretend_cpu):
    for flags, name in [("asimd", "generic"), ("asimd asimddp", "neon"), ("asimd asimddp i8mm bf16", "i8mm")]:
        pretend_cpu(flags, "aarch64")
        assert ktiree.Runtime().target == name
    pretend_cpu("", "riscv64")
    with pytest.raises(ktiree.Error, match="not on riscv64"):
        ktiree.Runtime()


def test_overriding_the_target(pretend_cpu, monkeypatch):
    pretend_cpu(HASWELL)
    monkeypatch.setenv("KTIREE_TARGET", "generic")
    assert (ktiree.Runtime().target, ktiree.Runtime(target="avx2").target) == ("generic", "avx2")
    with pytest.raises(ktiree.ArgumentError, match=r"lacks avx512_vnni.*use one of: avx2, generic"):
        ktiree.Runtime(target="avx512")
    monkeypatch.setenv("KTIREE_TARGET", "sse")
    with pytest.raises(ktiree.ArgumentError, match="KTIREE_TARGET names an unknown target"):
        ktiree.Runtime()


@pytest.mark.parametrize(
    "bad",
    [{"threads": 0}, {"threads": 2.0}, {"threads": 10**6}, {"shards": 0}, {"shards": 3, "threads": 2}, {"nodes": []}],
)
def test_bad_runtime_arguments(bad):
    with pytest.raises(ktiree.ArgumentError, match=next(iter(bad))):
        ktiree.Runtime(**bad)
