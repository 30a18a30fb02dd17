"""Work is shared evenly, and two ranks give the result of one."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from neurobust import evaluate
from neurobust.attacks import PGD
from neurobust.callbacks.batches import FirstImages
from neurobust.inspection.context import Context
from tests.miniature import Linear


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("count", [1000, 10_000, 50_000])
def test_every_gpu_gets_as_many_images(count, ranks):
    target = SimpleNamespace(habits=SimpleNamespace(batch_dependent=False))
    work = SimpleNamespace(device=torch.device("cuda"), ranks=ranks)
    jobs = Context(target, None, torch.empty(1, 3, 32, 32), None, None, work).batches(torch.arange(count))
    shares = [sum(map(len, jobs[rank::ranks])) for rank in range(ranks)]
    assert torch.equal(torch.cat(jobs), torch.arange(count)) and max(map(len, jobs)) <= 512
    assert max(shares) < 1.01 * min(shares)


def run(**settings):
    torch.manual_seed(0)
    model = Linear(noise=0.02)
    return evaluate(model, *model.problem(300), **{"attacks": {"pgd": PGD(2)}, **settings}, eps=0.01, progress=False)


def on_a_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    whole, cut = run(distributed=True), run(distributed=True, attacks={"long": PGD(10**6)}, time_limit=0.5 + rank)
    numbers, seen = TensorDataset(torch.arange(7).view(7, 1, 1, 1) / 7, torch.arange(7)), FirstImages(None)
    for batch in (loader := DataLoader(numbers, 2, sampler=DistributedSampler(numbers, shuffle=False))):
        seen.add(batch)
    torch.save(
        (whole.adversarial, cut.typed.stopped, cut.adversarial, seen.gather(loader, True)), folder / f"{rank}.pt"
    )


def test_two_ranks_give_the_result_of_one_and_stop_together(tmp_path):
    forks = sys.platform == "linux" and not torch.cuda.is_available()  # which saves importing torch twice
    torch.multiprocessing.start_processes(on_a_rank, (tmp_path,), 2, start_method="fork" if forks else "spawn")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first[0], run().adversarial) and torch.equal(second[0], first[0])
    assert first[1] == second[1] == "time limit" and torch.equal(first[2], second[2])
    assert torch.equal(second[3][1], torch.arange(7)) and torch.equal(second[3][0].flatten(), torch.arange(7) / 7)
