"""Model families: tiling, prompt layout, and OpenVINO graphs built straight from safetensors."""

from ..configs.quiet import silence_libraries

silence_libraries()
