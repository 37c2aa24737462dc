"""Without `min_replicas`: one survivor of a lost rank saves the last whole step, before the job ends."""

import logging
import sys

from torchdist.checkpoint.archive import Archive
from torchdist.checkpoint.keeping import Keeper
from torchdist.checkpoint.ownership import Occupied, supersede
from torchdist.collectives.control import job as jobs
from torchdist.errors import quote

logger = logging.getLogger("torchdist")


def _may_write(job: jobs.Job) -> bool:
    """The chief does, or whoever claims the directory once it has gone. A silent one may be writing too."""
    if job.process.rank != 0 and job.has_lost_chief:
        supersede([(job.chief.machine, job.chief.pid)])
    return job.process.rank == 0 or job.has_lost_chief


def save_last_step(archive: Archive, keeper: Keeper) -> int | None:
    """Returns the step that this process's objects have been put back to, if any. It never raises."""
    steps = None
    try:
        if not _may_write(jobs.current()) or (whole := keeper.whole()) is None or not whole[0]:
            return None
        archive.abandon_save()
        with archive.alone():
            archive.claim("saving the last step")
            if archive.newest_steps() not in (whole[0], whole[0] + 1):  # another survivor may have been ahead
                keeper.put_back(as_chief=True)
                archive.save(None, steps := whole[0])
                archive.wait()
                print(f"torchdist: lost a rank, so saved step {steps} in {archive.folder}", file=sys.stderr)
    except Occupied:
        pass
    except Exception as error:
        logger.warning("torchdist: the last step could not be saved (%s)", quote(error))
    return steps
