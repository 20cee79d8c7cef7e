"""Medium detail, against the same tiling asked for in the family's own terms."""

import json

from tests.support.random_qwen import write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import chat, drawing, image
from tests.support.tiny_model import write_tiny_model


def span(rig, picture, detail="auto", **options):
    [span] = rig.prepare(chat(image(picture, detail=detail), mm_processor_kwargs=options)).tasks[0].prompt.spans
    return span


def test_for_smolvlm_it_is_two_tiles_along_the_longer_edge(tmp_path):
    config = write_tiny_model(tmp_path) / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"size": {"longest_edge": 128}}))
    rig, photo = Rig(tmp_path, detail="medium"), drawing(1, (400, 300))
    assert [span(rig, photo, detail).layout.tiles for detail in ("low", "medium", "auto", "high")] == [1, 5, 5, 13]
    assert span(rig, photo) == span(rig, photo, "high", size={"longest_edge": 64})
    assert span(rig, photo, size={"longest_edge": 128}) == span(rig, photo, "high")


def test_for_qwen_it_is_half_the_tokens(tmp_path):
    rig, photo = Rig(write_qwen3_vl(tmp_path), kv_cache_bytes="16MB"), drawing(1, (1600, 1200))
    assert span(rig, photo, "medium") == span(rig, photo, max_pixels=640 * 32 * 32)
    assert 0.45 < span(rig, photo, "medium").layout.tile_tokens / span(rig, photo).layout.tile_tokens < 0.55
