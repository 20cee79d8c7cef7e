"""This machine, for an engine that runs without Ray."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..engine.devices import native_precisions, usable_cpus
from .cluster.placement import Node, Placement, device_fault, place, resolve_precisions

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # microseconds of CPU time, or "max", and the period that they are for


def this_machine() -> Node:
    """This machine as a node, with no more cores than a container's quota pays for, as Ray counts them."""
    cpus = usable_cpus()
    with contextlib.suppress(OSError, ValueError):
        quota_us, period_us = map(int, _CPU_QUOTA.read_text().split())
        cpus = cpus[: math.ceil(quota_us / period_us)]
    return Node("", "this machine", tuple(cpus), native_precisions())


def place_here(settings: Settings, here: Node | None = None) -> Placement:
    """The placement of one engine on all cores. They are not pinned, since the process is the caller's."""
    here = here or this_machine()
    precisions = resolve_precisions([here], settings)
    if fault := device_fault(here, settings, precisions):
        raise SetupError(fault)
    return replace(place([here], settings, 1, precisions)[0], pinned=False)
