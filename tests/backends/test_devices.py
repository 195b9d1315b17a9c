"""Choosing among devices that this machine does not have, from what torch would say of them."""

import re
import warnings

import pytest
import torch

import macft
from macft.backends.choice import choose_device
from macft.backends.torch.device import MemoryTracker
from macft.recipe import Machine
from tests.support import runs

GIB = 1 << 30
BUILT = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "compute_100"]
T4, FULL, PASCAL = ("Tesla T4", (7, 5), 14 * GIB), ("RTX 3090", (8, 6), GIB // 4), ("GTX 1080", (6, 1), 8 * GIB)


@pytest.fixture
def cards(monkeypatch):
    def install(*given, built=BUILT):
        def free(index):
            if given[index][2] is None:
                raise RuntimeError("CUDA error: out of memory")
            return given[index][2], 24 * GIB

        facts = {"is_available": lambda: True, "device_count": lambda: len(given), "get_arch_list": lambda: built}
        facts |= {"get_device_name": lambda i: given[i][0], "get_device_capability": lambda i: given[i][1]}
        for name, answer in (facts | {"mem_get_info": free, "memory_reserved": lambda _: 0}).items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install


def test_a_card_before_ampere_gets_float16(cards):
    cards(T4)
    device = choose_device(Machine(device="cuda"))
    assert (device.dtype, device.has_flash_attention) == ("float16", False)
    with pytest.raises(macft.MacftError, match="no real bfloat16"):
        choose_device(Machine(device="cuda", dtype="bfloat16"))


@pytest.mark.parametrize(
    ("card", "why"), [(PASCAL, "no kernels for cuda:0"), (FULL, "is full"), (("H100", (9, 0), None), "is full")]
)
def test_a_card_that_cannot_be_used_is_passed_over_with_the_reason(card, why, cards, capsys):
    cards(card, T4)
    assert choose_device(Machine(backend="torch")).name == "cuda:1" and why in capsys.readouterr().err
    with pytest.raises(macft.MacftError, match=why):
        choose_device(Machine(device="cuda:0"))
    cards(card)
    assert choose_device(Machine(backend="torch")).name == "cpu" and why in capsys.readouterr().err
    assert any(why in entry["problem"] for entry in runs.macft_cli("doctor", "--json").json["problems"])


@pytest.mark.parametrize(
    ("capability", "built", "is_usable"),
    [
        ((8, 9), ["sm_86"], True),
        ((8, 0), ["sm_86"], False),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 0), ["compute_90a"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_which_builds_have_kernels_for_a_card(capability, built, is_usable, cards):
    cards(("a card", capability, 8 * GIB), built=built)
    assert (choose_device(Machine(backend="torch")).kind == "cuda") == is_usable


def test_doctor_names_the_kernel_packages_that_a_card_lacks(cards, monkeypatch):
    monkeypatch.setattr("macft.backends.devices.is_importable", lambda module: module == "mamba_ssm")
    assert runs.macft_cli("doctor", "--json", "machine.device=cpu").json["kernel_packages"] == {}
    cards(T4)
    said = runs.macft_cli("doctor", "machine.backend=torch").out
    assert "`pip install flash-linear-attention` speeds up Qwen3.5" in said
    assert re.search(r"mamba-ssm +installed", said) and "No problems found" in said


def test_several_ranks_leave_room_for_nccl(cards, monkeypatch):
    cards(T4)
    alone = choose_device(Machine(device="cuda")).budget
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert choose_device(Machine(device="cuda")).budget == alone - (512 << 20)


def test_an_mps_device_that_does_not_work_is_passed_over(monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", refuse)
    assert choose_device(Machine(backend="torch")).name == "cpu" and "cannot use it" in capsys.readouterr().err


def test_the_cache_of_mps_does_not_count_against_the_budget(monkeypatch):
    held = {"tensors": 3 * GIB, "cache": 6 * GIB}
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: sum(held.values()))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: held.update(cache=0))
    memory = MemoryTracker(torch.device("mps"), 8 * GIB)
    memory.sample()
    assert memory.take_peak() == 3 * GIB


@pytest.mark.parametrize("has_warned_before", [False, True])
def test_a_driver_that_is_too_old_is_announced(has_warned_before, cards, monkeypatch, capsys):
    def is_available():
        if not has_warned_before:
            warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Update it.", stacklevel=1)
        return False

    cards()
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("shutil.which", lambda name: has_warned_before and name == "nvidia-smi")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert choose_device(Machine(backend="torch")).name == "cpu"
    assert re.search(r"Using cpu, since .*driver.* too old", capsys.readouterr().err)
    assert choose_device(Machine(device="cpu")).name == "cpu" and not capsys.readouterr().err
