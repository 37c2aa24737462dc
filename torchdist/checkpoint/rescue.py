"""Without `min_replicas`: one survivor of a lost rank saves the last whole step, before the job ends."""

import logging
import sys

from torchdist import randomness
from torchdist.checkpoint import alike, items
from torchdist.checkpoint.archive import Archive
from torchdist.checkpoint.keeping import Keeper
from torchdist.checkpoint.ownership import Occupied, supersede
from torchdist.collectives.control import job as jobs
from torchdist.errors import quote

logger = logging.getLogger("torchdist")


def _may_write(job: jobs.Job) -> bool:
    """The chief does, or whoever claims the directory once it has gone. A silent one may be writing too."""
    if job.process.rank != 0 and job.has_lost_chief:
        supersede([(jobs.without_node_rank(job.chief.machine), job.chief.pid)])
    return job.process.rank == 0 or job.has_lost_chief


def _differing_item(archive: Archive) -> str | None:
    """An object that the newest checkpoint holds once for each rank. A survivor has only its own."""
    for entry in archive.folder.entries()[:1]:
        differing = {name for own in archive.folder.open(entry).manifest["ranks"].values() for name in own}
        for item in alike.own_items(archive.items, archive.training):
            if item.name in differing:
                return item.name
    return None


def _save(archive: Archive, keeper: Keeper, steps: int) -> None:
    run, draws = archive.items[-1], keeper.draws
    assert isinstance(run, items.RunItem)
    if draws is not None:
        chiefs, *run.others = draws.states()
        randomness.restore({**chiefs, "host": []}, device=archive.training.device)
    try:
        keeper.put_back(as_chief=True)
        archive.save(None, steps)
    finally:
        run.others = ()
    archive.wait()
    has_workers = any(item.held.bookmark()["workers"][1] for item in archive.items if item.kind == "loader")
    caveat = ". Random draws may differ from an undisturbed run's" * (
        draws is None or draws.may_be_stale or has_workers
    )
    print(f"torchdist: lost a rank, so saved step {steps} in {archive.folder}{caveat}", file=sys.stderr)


def save_last_step(archive: Archive, keeper: Keeper) -> int | None:
    """Returns the step that this process's objects have been put back to, if any. It never raises."""
    steps = None
    try:
        if not _may_write(jobs.current()) or (whole := keeper.whole()) is None or not whole[0]:
            return None
        archive.abandon_save()
        with archive.alone():
            archive.claim("saving the last step")
            if (name := keeper.differing or _differing_item(archive)) is not None:
                logger.warning("torchdist: the last step is not saved, since %s differs between ranks", name)
            elif archive.newest_steps() not in (whole[0], whole[0] + 1):  # another may have been ahead
                _save(archive, keeper, steps := whole[0])
    except Occupied:
        pass
    except Exception as error:
        logger.warning("torchdist: the last step could not be saved (%s)", quote(error))
    return steps
