import io

import pytest
from PIL import Image

from prefill_pool.media.items import open_item
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import chat, drawing, file_bytes, image


def reported_size_and_tiles(rig, part):
    prepared = rig.prepare(chat(part, "Where?", max_tokens=1))
    [span], [response] = prepared.tasks[0].prompt.spans, rig.finish([rig.pipeline.submit(prepared)])
    item = open_item(prepared.media[span.digest], "", span.tiling)
    return response["prefill_pool"]["items"][0]["size"], list(rig.model.family.tiles(item, span.tiling))


@pytest.mark.parametrize("write", [write_qwen2_5_vl, write_qwen3_vl])
def test_a_qwen_items_size_is_that_of_the_pixels_that_its_encoder_gets(write, tmp_path):
    rig, exif, turned = Rig(write(tmp_path), kv_cache_bytes="16MB"), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    drawing(0, (200, 90)).save(turned, "JPEG", exif=exif)
    for data, is_wide in [(file_bytes(drawing(0, (200, 90))), True), (turned.getvalue(), False)]:
        (width, height), [tile] = reported_size_and_tiles(rig, image(data))
        assert tile.shape[1:3] == (height, width) and (width > height) == is_wide


@pytest.mark.parametrize(("detail", "size", "count"), [("high", [64, 32], 3), ("low", [32, 32], 1)])
def test_a_smolvlm_items_size_is_that_of_its_crops_together(rig, detail, size, count):
    reported, tiles = reported_size_and_tiles(rig, image(drawing(0, (200, 90)), detail=detail))
    assert (reported, len(tiles)) == (size, count)
