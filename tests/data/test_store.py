"""The store gives back exactly what a tensor would."""

import numpy as np
import pytest
import torch

from neurobust.data.store import ImageStore
from neurobust.evaluation.identity import digest


@pytest.mark.parametrize("in_memory", [1, 2**24])
def test_a_store_is_indexed_like_a_tensor_and_leaves_its_base_alone(in_memory, monkeypatch):
    monkeypatch.setattr("neurobust.data.store._IN_MEMORY", in_memory)
    base = torch.rand(9, 3, 4, 4)
    store, twin, before = ImageStore.over(base), base.clone(), base.clone()
    for rows, exact in ((slice(2, 6), True), (torch.tensor([7, 3]), False), (3, True), (slice(0), True), (2, False)):
        shape = twin[rows].shape
        store[rows] = twin[rows] = torch.randint(256, shape) / 255 if exact else torch.rand(shape)
    for index in (0, -1, slice(None), slice(0), slice(1, 8, 3), torch.tensor([8, 3, 3]), torch.arange(9) > 4):
        assert torch.equal(store[index], twin[index])
    assert torch.equal(base, before) and np.array_equal(store, twin.numpy())
    assert (store.shape, digest(store)) == (twin.shape, digest(twin))


def test_8_bit_images_take_a_byte_a_value_and_a_rewrite_takes_no_more_room():
    store = ImageStore((1, 16, 16))
    store.append(torch.arange(256).view(1, 1, 16, 16).expand(4, -1, -1, -1) / 255)
    assert store._end == 4 * 256
    for _ in range(3):
        store[1] = torch.rand(1, 16, 16)
    assert store._end == 8 * 256
