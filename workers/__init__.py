"""The two ways to run engines: as a pool of Ray actors, or one in this process."""

from ..configs.quiet import silence_libraries

silence_libraries()
