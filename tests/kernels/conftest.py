import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from prefill_pool.kernels import calls
from prefill_pool.kernels.library import usable_builds

# test_sanitizer.py runs these tests again, on builds of its own.
_SANITIZED = os.environ.get("TEST_SANITIZED_KERNELS")
if _SANITIZED:  # The folder above is left out then, since it loads Ray and OpenVINO.
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
BUILDS = usable_builds(Path(_SANITIZED)) if _SANITIZED else usable_builds()
VARIANTS = [(name, bits) for name in BUILDS for bits in (16, 8) if (name, bits) != ("avx2", 8)]


@pytest.fixture(scope="module", params=VARIANTS, ids=lambda variant: f"{variant[0]}-int{variant[1]}")
def variant(request):
    """A build that this CPU can run, and a number of bits that it has."""
    with pytest.MonkeyPatch.context() as patch:
        if _SANITIZED:  # The sanitizer guards the ends of what malloc gives, and not those of a mapping.
            patch.setattr(calls, "zeros", lambda *shape: np.zeros(shape, np.uint8))
        yield BUILDS[request.param[0]], request.param[1]
