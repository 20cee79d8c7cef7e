"""Runs tasks on one device. Knows nothing of Ray."""

from ..configs.quiet import silence_libraries

silence_libraries()
