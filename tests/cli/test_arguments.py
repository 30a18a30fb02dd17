"""How the command reads its arguments."""

import inspect
from typing import Union

import pytest
from lightning.pytorch import Trainer


def test_one_batch_is_not_all_of_them_in_whichever_order_the_trainers_union_was_cached(cli, monkeypatch, capsys):
    annotations = inspect.unwrap(Trainer.__init__).__annotations__
    monkeypatch.setitem(annotations, "limit_train_batches", Union[float, int, None])  # noqa: UP007
    with pytest.raises(SystemExit):
        cli("fit", "-c", "baseline/cnn-mnist", "--trainer.limit_train_batches", 1, "--print_config")
    assert "limit_train_batches: 1\n" in capsys.readouterr().out
