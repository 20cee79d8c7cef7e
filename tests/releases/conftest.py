import json
import shutil
from pathlib import Path

import pytest

from tests.releases.inputs import MODELS, model_digest

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("*/models.json"))
assert SAMPLES, "no release has a sample"


@pytest.fixture(params=SAMPLES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def is_early(release):
    """Whether the release took choices literally, cut answers at 256 tokens, and kept a journal for each detail."""
    return release.name in ("0cf8869", "c9bb5a2")


@pytest.fixture
def sample(release, tmp_path, monkeypatch):
    """A copy of a release's sample, which is also the working folder."""
    folder = shutil.copytree(release, tmp_path / "sample")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return folder


@pytest.fixture
def write_model(sample):
    """Writes a model that the sample was made with. A sample holds only their digests, to stay small."""

    def write(name):
        folder = MODELS[name](sample.with_name(name))
        assert model_digest(folder) == json.loads((sample / "models.json").read_text())[name], (
            f"tests/support no longer writes the model {name!r} that this sample was made with, so none of its keys "
            "can match. Undo the change to its writer (or look at numpy's generator), and give a new model a new name."
        )
        return folder

    return write


@pytest.fixture
def model(write_model):
    return write_model("tiny")
