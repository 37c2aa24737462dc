"""Which checkpoints a run may delete, and in which order."""

from torchdist.checkpoint.folder import Entry


class Rotation:
    """A run's own checkpoints are those that it saved, and those that were there when it restored one."""

    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self.own: set[Entry] = set()
        self.abandoned: set[int] = set()  # the serials of those that the run has gone back past

    def adopt(self, found: list[Entry], restored: Entry, abandoned: list[int], damaged: set[Entry]) -> None:
        """Damaged ones stay for their owner to look at. `abandoned` is from the restored one's manifest."""
        self.own = set(found) - damaged
        self.abandoned = {
            each.serial for each in found if each.serial > restored.serial or each.serial in abandoned
        }

    def add(self, newest: Entry) -> list[Entry]:
        """Those that it replaces. The abandoned go before the ones that led to it."""
        self.own.add(newest)
        alike = [each for each in self.own if each.name == newest.name]
        alike.sort(key=lambda each: (each.serial in self.abandoned, -each.serial))
        replaced = alike[1 if newest.name else self._keep or len(alike) :]
        self.own.difference_update(replaced)
        self.abandoned.difference_update(each.serial for each in replaced)
        return replaced
