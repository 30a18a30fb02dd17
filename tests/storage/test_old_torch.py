"""Weights in the format that `torch.save` had before zip files."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from neurobust import InputError
from neurobust.storage.checkpoints import read_tensors


def save_old(saved, path):
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    return path


def test_an_old_file_gives_what_was_saved(tmp_path):
    table = torch.arange(24.0).view(4, 6)
    kinds = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    saved = {
        "state_dict": nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)).state_dict(),
        "views": [table, table.T[1::2, 1:], torch.empty(0, 3), nn.Parameter(torch.ones(2))],
        "kinds": [table.to(kind) for kind in kinds],
        "epoch": 3,
    }
    assert_close(read_tensors(save_old(saved, tmp_path / "old.pth")), saved, rtol=0, atol=0)


def test_a_cut_file_is_refused_wherever_it_is_cut(tmp_path):
    whole = save_old({"weight": torch.ones(5)}, path := tmp_path / "old.pth").read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            read_tensors(path)


def test_a_tensor_may_not_reach_past_its_storage(tmp_path):
    whole = save_old({"weight": torch.ones(77)}, path := tmp_path / "old.pth").read_bytes()
    shape = b"K" + bytes([77]) + pickle.TUPLE1
    assert whole.count(shape) == 1
    path.write_bytes(whole.replace(shape, b"K" + bytes([78]) + pickle.TUPLE1))
    with pytest.raises(InputError, match="cannot be opened"):
        read_tensors(path)


def test_an_old_file_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(InputError, match="more than tensors"):
        read_tensors(save_old({"weight": Touch()}, tmp_path / "old.pth"))
    assert not (tmp_path / "touched").exists()
