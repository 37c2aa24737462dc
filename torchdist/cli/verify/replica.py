"""One process of `verify`. Alone it records the script's updates; among ranks it compares with those."""

import functools
import json
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchdist as td
from torchdist import context, randomness
from torchdist.cli.verify import sparing, taming
from torchdist.cli.verify.comparing import Comparer, Difference, Tensors, Update
from torchdist.collectives import codec
from torchdist.data.distributor import Distributor
from torchdist.embedding.shards import shard_of
from torchdist.parameters import parameters_of, uncompiled
from torchdist.patches import Change, Patches
from torchdist.raw import is_dtensor
from torchdist.sharding import sharding_of
from torchdist.strategies import factory, flags, settings
from torchdist.strategies.launching.processes import die_with_parent
from torchdist.strategies.setup import Setup

_ACROSS_ROWS = (
    "The loop works across rows, as mixup, cutmix, contrastive losses and normalising by the batch's mean "
    "do, and each replica has only its slice. Compute that from strategy.gather(x)."
)
_COUNT = (
    "The loss is a masked or weighted mean, or a sum. Pass strategy.backward(loss, count=mask.sum()), or "
    "reduction='sum'."
)
_RANDOM = (
    "The step draws random numbers, as for noise, mixup or a shuffle, and each replica draws its own. "
    "Noise for each row does no harm. To check the rest, make each draw depend on its row."
)
_SHARDED = "With sharded=True each rank reads its own batches, so one process's batch is another."
_PADDING = (
    "collate_fn pads each slice to its own width, and the model does not mask the padding, as convolutions "
    "and batch norm do not. Pad to a fixed width."
)
_SEED = "backward was given gradient=, which differs between the replicas if it comes from their loss."
_CAUSES = {
    "gradient": [
        _COUNT,
        _ACROSS_ROWS,
        "The dataset draws random numbers, as for augmentation, which differ between replicas and do no "
        "harm.",
        _PADDING,
        "A hook clamps each replica's part of the gradient.",
    ],
    "buffer": [
        "The model updates this buffer from the rows that it sees, and each replica sees only its slice. "
        "Update it from strategy.gather(x).",
        "It belongs to a batch norm, and prepare was given sync_batchnorm=False.",
    ],
    "weight": [
        "The loop changes weights in place, by noise or from its own rows. Draw noise with "
        "strategy.broadcast.",
        "The learning rate depends on the replicas: on their number, or on a loss that was not given to "
        "strategy.reduce.",
    ],
}


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True).contiguous()


def _draws_of(strategy: td.Strategy) -> bytes:
    return codec.encode(randomness.capture(device=strategy.device))


class Replica:
    """Stands between the script and torchdist."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan, self._folder, self._is_alone = plan, Path(plan["folder"]), os.environ["WORLD_SIZE"] == "1"
        self._strategy: td.Strategy | None = None
        self._models: list[nn.Module] = []
        self._comparer, self._before = Comparer(), Tensors()
        self._steps = self._depth = 0
        self._warnings: list[str] = []
        self._hints: list[str] = []
        self._draws = b""  # the generators' state after the latest batch or update
        self._has_loader = False

    # The script's calls

    def install(self) -> None:
        get_strategy, autocast = factory.get_strategy, torch.autocast.__enter__

        def get(name: object = None, *, device: Any = None, timeout: Any = None, **_: Any) -> td.Strategy:
            """Whatever the script asks for, it gets mirrored ranks."""
            options = {"device": device, "timeout": timeout}
            if (
                settings.resolve(("device",), options).get("device") != torch.device("cpu")
                and 0 < torch.cuda.device_count() < self._plan["ranks"]
            ):
                options |= {"device": "cuda:0", "transport": None if self._is_alone else "gloo"}
            if self._strategy is None or td.current_strategy() is not self._strategy:
                self._strategy = get_strategy("one_device" if self._is_alone else "mirrored", **options)
                self._watch(self._strategy)
            return self._strategy

        def launch(
            fn: Callable[..., Any], /, *args: Any, replicas: int = 0, strategy: str = "", **options: Any
        ) -> NoReturn:
            fn(get(**options), *args)
            self.finish()

        def enter(context: Any) -> Any:
            self._comparer.dtypes |= {context.fast_dtype} if context._enabled else set()
            return autocast(context)

        for module in (td, flags):
            vars(module)["get_strategy"] = get
        vars(td)["launch"] = launch
        torch.autocast.__enter__ = enter  # type: ignore[method-assign]
        register_optimizer_step_post_hook(
            lambda optimizer, *_: None if self._depth else self._after_update(optimizer)
        )
        warnings.showwarning = self._note_warning

    def _note_warning(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        self._warnings += [str(message)] if issubclass(category, td.TorchdistWarning) else []

    def _watch(self, strategy: td.Strategy) -> None:
        prepare, distribute, backward = strategy.prepare, strategy.distribute, strategy.backward

        def watched_prepare(model: nn.Module, *optimizers: Optimizer, **options: Any) -> Any:
            result = prepare(model, *optimizers, **options)
            taming.turn_own_dropout_off(model)
            self._models += [] if uncompiled(model) in self._models else [uncompiled(model)]
            self._exchange(f"prepare {self._steps} {len(self._models)}", compares=False)
            for optimizer in optimizers:
                patches.wrap(Change.STEP, optimizer, "step", self._around_step)
            return result

        def watched_distribute(loader: Any, *, sharded: bool = False) -> Any:
            self._hints += [_SHARDED] * sharded
            self._has_loader = True
            return distribute(
                loader if sharded else taming.with_short_first_batch(loader, self._plan["ranks"]),
                sharded=sharded,
            )

        def watched_backward(*args: Any, **kwargs: Any) -> None:
            self._hints += [_SEED] * ("gradient" in kwargs)
            backward(*args, **kwargs)

        def note_draws(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._draws = _draws_of(strategy)
            return send(*args, **kwargs)

        patches = Patches()
        distributor = context.part(Distributor, strategy)
        vars(distributor)["send"] = functools.partial(note_draws, distributor.send)
        vars(strategy).update(
            prepare=watched_prepare, distribute=watched_distribute, backward=watched_backward
        )

    def _around_step(
        self, step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._depth += 1
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._after_update(optimizer)
        return result

    # Recording and comparing

    def _after_update(self, optimizer: Optimizer) -> None:
        held = set(parameters_of(optimizer))
        if not td.has_strategy() or not any(
            each in held for model in self._models for each in model.parameters()
        ):
            return
        before, self._draws = self._draws, _draws_of(td.current_strategy())
        self._hints += [_RANDOM] * (before not in (b"", self._draws))
        self._steps += 1
        if (difference := self._exchange(f"step {self._steps}", compares=True, held=held)) is not None:
            self.finish(difference=self._explain(difference))
        if self._steps == self._plan["steps"]:
            self.finish()

    def _state(self, held: set[Tensor]) -> Update:
        assert self._strategy is not None
        state = Update({}, {}, {})
        for number, model in enumerate(self._models):
            prefix = f"model {number}'s " * bool(number)
            parameters = dict(model.named_parameters(remove_duplicate=False))
            for name, value in self._strategy.state_dict(model).items():
                if isinstance(value, Tensor) and not value.is_quantized:
                    (state.weights if name in parameters else state.buffers)[prefix + name] = _on_host(value)
            for name, each in model.named_parameters():
                # A table's gradient shows in its update.
                if each in held and each.grad is not None and not shard_of(each):
                    whole = sharding_of(each).full(each.grad) if is_dtensor(each) else each.grad
                    state.gradients[prefix + name] = _on_host(whole)
        return state

    def _exchange(self, moment: str, compares: bool, held: set[Tensor] | None = None) -> Difference | None:
        """Alone, write the state down. Among ranks, compare with what was written, and go on from that."""
        assert self._strategy is not None
        mine = self._state(held or set())
        paths = [self._folder / f"{moment} {field}" for field in Update._fields]
        if self._is_alone:
            for path, tensors in zip(paths, mine, strict=True):
                save_file(tensors, path)
            return None
        if not paths[0].exists():
            return (
                Difference("weight", "", "the ranks make this update, but one process has finished")
                if compares
                else None
            )
        theirs = Update(*(load_file(path) for path in paths))
        theirs = Update(
            *(
                {name: each[name] for name in {**order, **each} if name in each}
                for each, order in zip(theirs, mine, strict=True)
            )
        )
        mesh = context.part(Setup, self._strategy).mesh
        found = self._comparer.first_difference(mine, theirs, self._before) if compares else None
        if everyones := [each for each in mesh.world.gather_values(list(found or ()), "verify") if each]:
            return Difference(*everyones[0])
        self._before = theirs.weights | theirs.buffers
        for number, model in enumerate(self._models):
            prefix, names = f"model {number}'s " * bool(number), self._strategy.state_dict(model)
            model.load_state_dict(
                {name: self._before[prefix + name] for name in names if prefix + name in self._before},
                strict=False,
            )
        return None

    def _explain(self, difference: Difference) -> dict[str, Any]:
        kind, name, how = difference
        what = {
            "gradient": f"the gradient of {name}",
            "buffer": f"the buffer {name}",
            "weight": f"the weight {name}",
        }[kind]
        causes = [*dict.fromkeys(self._hints), *_CAUSES[kind]]
        return {
            "step": self._steps,
            "tensor": name,
            "kind": kind,
            "what": f"{what} {how}" if name else how,
            "causes": causes,
        }

    def finish(self, **facts: Any) -> NoReturn:
        """End the process at once, so that nothing more of the script runs."""
        report = {
            "steps": self._steps,
            "has_strategy": self._strategy is not None,
            "has_loader": self._has_loader,
            "warnings": self._warnings,
            **facts,
        }
        (self._folder / f"{self._plan['name']}.json").write_text(json.dumps(report))
        try:
            if "failure" not in facts and td.has_strategy():
                td.current_strategy().close()
        finally:
            os._exit(0)


def main() -> None:
    plan, is_module = json.loads(sys.argv[1]), sys.argv[2] == "-m"
    die_with_parent(plan["parent"])
    replica = Replica(plan)
    replica.install()
    taming.seed()
    taming.turn_dropout_off()
    sparing.spare_checkpoints(Path(plan["folder"]))
    sys.argv[:] = sys.argv[2 + is_module :]
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
            runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            frames = [
                each
                for each in traceback.format_exception(error)
                if "runpy" not in each and __file__ not in each
            ]
            is_secondary = isinstance(error, td.PeerLostError | td.CollectiveAbortedError)
            output = (Path(plan["folder"]) / f"{plan['name']}.log").read_text(errors="replace")[-1500:]
            replica.finish(failure=(output + "".join(frames)[-3000:]).strip(), is_secondary=is_secondary)
    replica.finish()


if __name__ == "__main__":
    main()
