"""The matrix products under AKOrN and Muon, whichever library the CPU gets them from."""

import pytest
import torch
from torch.testing import assert_close

from neurobust.runtime import products
from neurobust.runtime.products import at_full_rate, cpu_multiplies, multiply


@pytest.mark.parametrize("stack", [(), (3,)])
def test_a_large_product_keeps_every_bit_of_float32_even_under_autocast(stack):
    left, order = torch.randn(*stack, 256, 256), torch.randperm(256)
    with torch.autocast("cpu", torch.bfloat16):
        shuffled = multiply(left, torch.eye(256)[:, order].expand_as(left))
    assert torch.equal(shuffled, left[..., order])


def test_a_product_of_transposed_operands_goes_into_the_given_tensor():
    left, right, out = torch.randn(4, 96, 128).mT, torch.randn(4, 160, 96).mT, torch.empty(4, 128, 160)
    assert multiply(left, right, out) is out
    assert_close(out, (left.double() @ right.double()).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("setting", ["none", "ieee"])
def test_the_users_precision_is_put_back_even_after_an_error(setting, monkeypatch, request):
    monkeypatch.setattr(products, "_onednn_is_faster_and_exact", lambda: True)
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    matmul.fp32_precision = setting
    with pytest.raises(RuntimeError, match="cannot be multiplied"), at_full_rate(torch.ones(1), 2**30):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert matmul.fp32_precision == setting


def test_a_cpu_that_would_round_keeps_the_default_library(monkeypatch):
    monkeypatch.setattr(products, "has_avx512", lambda: True)
    monkeypatch.setattr(products, "cpu_multiplies", lambda dtype: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    assert not products._onednn_is_faster_and_exact.__wrapped__()
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(torch, "mm", lambda left, right, out: left.bfloat16().float() @ right)
    assert not products._onednn_is_faster_and_exact.__wrapped__()


def test_avx512_without_its_bfloat16_instructions_does_not_count(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert not cpu_multiplies.__wrapped__(torch.bfloat16)
