"""The engine that runs tasks on one device, and the pool of Ray actors around it."""

from ..configs.quiet import silence_libraries

silence_libraries()
