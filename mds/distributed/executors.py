"""Moved to `mds.distributed.workers`. Delete this file once nothing imports it."""

from mds.distributed.workers import ExecutorChoice, connected_ray, to_runner

__all__ = ["ExecutorChoice", "connected_ray", "to_runner"]
