"""One process's use of the user's loader, in a way that can be taken up again in the middle of a pass."""

import copy
import functools
import itertools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from torchdist import randomness, shielding
from torchdist.data import states
from torchdist.data.batches import mark_rows

_SCHEDULERS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

Workers = dict[int, Any]  # each worker's generators, as its latest batch left them


def _is_plain(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    """Whether its batches are just what its batch sampler picks from its dataset."""
    return (
        _is_plain(loader)
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


def _with_wrapped(dataset: Any) -> list[Any]:
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    return [dataset, *([] if inner is None else _with_wrapped(inner))]


def _worker() -> tuple[int, list[Any]]:
    info = get_worker_info()
    assert info is not None
    return info.id, randomness.generators_of(_with_wrapped(info.dataset))


class _StartWorker:
    """Shields a loader's worker from signals, and gives it back its generators."""

    def __init__(self, users: Callable[[int], None] | None, states: Workers) -> None:
        self._users, self._states, self._trainer = users, states, os.getpid()

    def __call__(self, number: int) -> None:
        shielding.shield(_SCHEDULERS_SIGNALS, self._trainer)
        if self._users is not None:
            self._users(number)
        if number in self._states:
            randomness.restore(self._states[number], _worker()[1])


class _CollateAndReport:
    """Sends a worker's generators along with each batch, for checkpoints."""

    def __init__(self, users: Callable[[Any], Any]) -> None:
        self._users = users

    def __call__(self, rows: Any) -> list[Any]:
        number, generators = _worker()
        return [self._users(rows), number, randomness.capture(generators)]


def _collate_and_mark(users: Callable[[Any], Any], known: set[tuple[Any, ...]], samples: list[Any]) -> Any:
    return mark_rows(users(samples), samples, known)


class _Skipping:
    """A batch sampler that drops its first `skip` batches, whose rows are then never loaded."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler, self.skip = sampler, 0
        self._latest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self._latest = iter(self._sampler)
        return self._after_catching_up(self._latest)

    def _after_catching_up(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.catch_up()
        yield from batches

    def catch_up(self) -> None:
        skip, self.skip = self.skip, 0
        deque(itertools.islice(self._latest, skip), maxlen=0)


class Reader:
    """Iterates as the loader does. `wrap_sampler` stands between an indexed loader and its batch sampler."""

    def __init__(self, loader: Any, wrap_sampler: Callable[[Iterable[Any]], Any] | None = None) -> None:
        self.loader = self._copy = loader
        self.workers: Workers = {}
        self.launched = False  # whether persistent workers are running, so that a pass draws no seed for them
        self.num_workers: int = loader.num_workers if _is_plain(loader) else 0
        self._skipping: _Skipping | None = None
        self._turn = 0  # the running worker i stands for worker i + turn of the run that was never stopped
        self._relaunch = self._skips_a_pass = False
        self.has_run_dry = False  # in this pass, so that a stream's state may be that of the next one
        if not _is_plain(loader):
            return
        # A copy keeps a subclass and its settings. DataLoader forbids assigning a sampler, hence `vars`.
        self._copy = copy.copy(loader)
        settings = vars(self._copy)
        settings.update(in_order=True, _iterator=None)
        if is_indexed(loader):
            self._skipping = _Skipping(loader.batch_sampler)
            self.sampler: Any = self._skipping if wrap_sampler is None else wrap_sampler(self._skipping)
            settings.update(batch_sampler=self.sampler)
        if self.num_workers:
            settings.update(collate_fn=_CollateAndReport(loader.collate_fn))

    def mark_rows(self) -> None:
        """For a stream whose batches will be cut, since a list of tensors may be its rows or its columns."""
        loader = self.loader
        if (
            _is_plain(loader)
            and loader.batch_size
            and not is_indexed(loader)
            and loader.collate_fn is not default_collate
        ):
            collate = functools.partial(_collate_and_mark, loader.collate_fn, set())
            self._copy.collate_fn = _CollateAndReport(collate) if self.num_workers else collate

    def stateful(self) -> Any:
        """The loader or its stream, if that can say how far it has got. A worker's copy cannot be asked."""
        is_stream = (
            _is_plain(self.loader)
            and not self.num_workers
            and isinstance(self.loader.dataset, IterableDataset)
        )
        holder = self.loader.dataset if is_stream else self.loader
        return holder if states.has_methods(holder) and not _is_plain(holder) else None

    def resume_dry(self, stream: Any, state: Any) -> None:
        """Have the next pass be empty, and the one after it whole, whichever of the two that state means."""
        stream.load_state_dict(copy.deepcopy(state))
        if list(itertools.islice(self._copy, 1)):
            stream.load_state_dict(copy.deepcopy(state))
        self._skips_a_pass = True

    def seed_workers_apart(self, is_chief: bool) -> None:
        """A generator that is seeded like the chief's would repeat its workers' augmentations."""
        self._copy.generator = self.loader.generator if is_chief else None

    def samplers(self) -> list[Any]:
        sampler = getattr(self.loader, "batch_sampler", None)
        return [getattr(self.loader, "sampler", None), sampler, getattr(sampler, "sampler", None)]

    def sampler_generators(self) -> list[Any]:
        return randomness.generators_of(self.samplers())

    def generators(self) -> list[Any]:
        """Those that the loader, its samplers and its dataset hold."""
        return randomness.generators_of([*_with_wrapped(self.loader), *self.samplers()])

    def __iter__(self) -> Iterator[Any]:
        return self.start()

    def start(self) -> Iterator[Any]:
        self.has_run_dry, self._skips_a_pass = self._skips_a_pass, False
        if self.has_run_dry:
            return iter(())
        if not self.num_workers:
            batches: Iterator[Any] = iter(self._copy)
            return batches if self.stateful() is None else self._noting_the_end(batches)
        count, loader = self.num_workers, self._copy
        if not (self._relaunch or loader.persistent_workers):
            self.workers, self._turn = {}, 0
        turned = {(number - self._turn) % count: state for number, state in self.workers.items()}
        loader.worker_init_fn = _StartWorker(self.loader.worker_init_fn, turned)
        generator, turn = loader.generator, self._turn
        if self._relaunch:
            loader._iterator = None
            if self.launched:
                loader.generator = torch.Generator()
                loader.generator.seed()
        try:
            loaded = iter(loader)
        finally:
            loader.generator = generator
        self.launched = loader.persistent_workers
        self._relaunch, self._turn = self.launched and turn != 0, 0
        return map(lambda loaded: self._unpack(loaded, turn), loaded)  # noqa: C417 - a generator would hold the batch

    def _noting_the_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A DataLoader meets its stream's end in filling a short last batch, and nothing public says so."""
        fetcher = vars(batches)["_dataset_fetcher"] if _is_plain(self.loader) else None
        while box := list(itertools.islice(batches, 1)):
            self.has_run_dry = fetcher is not None and fetcher.ended
            yield box.pop()
        self.has_run_dry = True

    def _unpack(self, loaded: list[Any], turn: int) -> Any:
        self.workers[(loaded[1] + turn) % self.num_workers] = loaded[2]
        return loaded[0]

    def wind_to(self, batches: int, launched: bool, at_start: Workers, now: Workers) -> int:
        """Have the next pass start that far in, if it can. Returns the batches that it skips unloaded."""
        # A worker that has yet to answer has a state that only its own number gives it.
        skip = batches if self._skipping is not None and batches >= self.num_workers else 0
        if self._skipping is not None:
            self._skipping.skip = skip
        if self.num_workers:
            self.launched, self._relaunch = launched and self._copy.persistent_workers, True
            self.workers = dict(now if skip else at_start if self.launched else {})
            self._turn = skip % self.num_workers
        return skip

    def catch_up(self) -> None:
        """Run the sampler up to that place now, since it may draw from the global generators."""
        if self._skipping is not None:
            self._skipping.catch_up()
