"""A pickle names classes, modules and attributes, so those in the stored one must stay, or get aliases."""

import io
from pathlib import Path

import pytest
import torch

import torchdist as td

STORED = Path(__file__).parent / "formats" / "pickled.pt"


@pytest.mark.parametrize("saved_again", [False, True])
def test_pickled_tables_go_on_training(saved_again):
    """They were saved after one step of td.optim.Adagrad(lr=1), with gradients of 1 in the rows used here."""
    stored = torch.load(STORED, weights_only=False)
    if saved_again:
        torch.save(stored, file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    strategy = td.get_strategy("one_device", device="cpu")
    tables, optimizer = strategy.prepare(stored["tables"], stored["optimizer"])
    found = tables({"users": torch.tensor([0, 1]), "seen": torch.tensor([[0]])})
    strategy.backward(found["users"].sum() + found["seen"].sum())
    optimizer.step()
    second = 0.5**0.5
    expected = {"users.weight": [[1, 2], [2 - second, 3 - second], [5, 6]], "seen.weight": [[-second], [2]]}
    torch.testing.assert_close(
        dict(strategy.state_dict(tables)), {name: torch.tensor(rows) for name, rows in expected.items()}
    )
    variable = stored["variable"]
    assert (variable.assign_add(1), variable.aggregation) == (8, "mean") and "seen rows" in repr(variable)
