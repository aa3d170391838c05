"""Run the benchmarks: `python -m benchmarks`, with the `benchmark` extra installed."""

import argparse
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

from benchmarks import growth, plot
from benchmarks.speed import JOBS
from benchmarks.workloads import MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default all: {', '.join(JOBS)}, growth")
    parser.add_argument("--megabytes", type=int, default=500, help="the size of each workload")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--plot", help="draw the ratios into this picture")
    options = parser.parse_args()
    jobs, results = options.jobs or [*JOBS, "growth"], []
    if unknown := set(jobs) - {*JOBS, "growth"}:
        parser.error(f"there is no job {unknown.pop()!r}")
    gc.freeze()  # Or each collection between rounds would walk all of torch.
    for job in jobs:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            if job == "growth":
                growth.run(Path(folder), options.megabytes * MB)
            elif job.startswith("compress") and "MDS_MNIST" not in os.environ:
                print(f"{job} is skipped: set MDS_MNIST to a folder of MNIST files")
            elif job == "mixing" and not importlib.util.find_spec("streaming"):
                print(f"{job} is skipped: pip install --no-deps mosaicml-streaming")
            else:
                for result in JOBS[job](Path(folder), options.megabytes * MB):
                    print(result, flush=True)
                    results.append(result)
    if options.plot:
        plot.draw(results, options.plot)


if __name__ == "__main__":
    main()
