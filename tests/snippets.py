"""The manual's Python, and the names that it takes for granted. As a script, prints the README's loop."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
GIVEN = """
import itertools
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import torchdist as td

torch.manual_seed(0)
rows = TensorDataset(torch.randn(21, 4), torch.arange(21) % 3)
model, loss_fn = nn.Linear(4, 3), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader, held_out = DataLoader(rows, 8, shuffle=True), DataLoader(rows, 8)
"""


def of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def sides(page):
    """The script in the page's diff: before it, and after."""
    lines = of(page, "diff")[0].splitlines()
    return ["".join(f"{line[1:]}\n" for line in lines if line[:1] != other) for other in "+-"]


def tutorial(loader="", before_run=""):
    """Its last train.py, with that code put before the checkpointer, and that before the training."""
    head, rest = sides("docs/tutorial.md")[1].partition("for epoch")[0], of("docs/tutorial.md")[0]
    return head + loader + rest.replace("checkpointer.run(", f"{before_run}checkpointer.run(")


if __name__ == "__main__":
    print(GIVEN, of("README.md")[0], 'print("trained with", td.__file__)', sep="\n")
