import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from neurobust.inspection.state import Snapshot
from opl import AKOrN
from opl.fast import memory


@pytest.fixture
def unclaimed(monkeypatch):
    monkeypatch.setattr(memory, "_claimed", weakref.WeakValueDictionary())


def test_memory_is_lent_again_only_after_its_last_view_is_gone(unclaimed):
    _claim, like, size = memory.claim(), torch.empty(0), (3, 2**17)
    view = memory.empty(size, like).fill_(1)[1]
    address = view.untyped_storage().data_ptr()
    other = memory.empty(size, like).fill_(2)
    assert view.eq(1).all()
    del view
    assert memory.empty(size, like).data_ptr() == address != other.data_ptr()


@given(st.lists(st.tuples(st.integers(1, 1500), st.integers(0, 9)), max_size=60))
def test_loans_never_overlap_and_all_come_back(requests):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_SEGMENT", 1024)
        pool, slots = memory._Pool(), {}
        for size, slot in requests:
            slots[slot] = pool.lend(size).fill_(slot)
            assert slots[slot].data_ptr() % 64 == 0
            assert all(loan.eq(owner).all() for owner, loan in slots.items())
    slots.clear()
    pool.release()
    assert not pool.segments


def test_the_memory_goes_back_with_the_last_model(unclaimed):
    net = AKOrN(16).eval()
    net(torch.rand(32, 3, 32, 32))
    (segment,) = (weakref.ref(each.bytes) for each in memory.claim().segments)
    net = pickle.loads(pickle.dumps(copy.deepcopy(net)))
    gc.collect()
    assert segment() is not None
    del net
    gc.collect()
    assert segment() is None


def test_putting_a_models_state_back_does_not_lend_a_block_twice():
    net, like = AKOrN(4, layers=1), torch.zeros(())
    earlier, state = memory.empty((2**18,), like), Snapshot(net)
    kept = memory.empty((2**18,), like).fill_(1)
    state.restore()
    later = memory.empty((2**18,), like).fill_(2)
    assert len({each.data_ptr() for each in (earlier, kept, later)}) == 3 and kept.eq(1).all()
