"""Detecting that this process is one of several, which must not all train on the same batches."""

import os
import sys

from mds.base.errors import MisuseError
from mds.sampling.plans.plan import Ranking

# The number of processes, as set by torchrun, Slurm's srun, Open MPI, MPICH, Intel MPI and MVAPICH.
_COUNTS = (
    *("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
)


def torch_ranking() -> Ranking | None:
    """The rank and the world size of `torch.distributed`, if it is in use."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None


def require_alone() -> None:
    counts = {name: os.environ.get(name, "") for name in _COUNTS}
    # A Slurm job's own script is one process, and one srun may use fewer tasks than the job has.
    is_job_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if is_job_script or counts["SLURM_STEP_NUM_TASKS"]:
        del counts["SLURM_NTASKS"]
    counts["torch.distributed"] = str((torch_ranking() or (0, 1))[1])
    for name, count in counts.items():
        if count.isdecimal() and int(count) > 1:
            raise MisuseError(
                f"{name} says that there are {count} processes, but this feed knows no rank, so "
                "each of them would get every batch",
                "use mds.torch.loader after torch.distributed.init_process_group, or give the feed "
                "rank and world_size (0 and 1 for every batch)",
            )
