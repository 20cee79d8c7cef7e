from prefill_pool.data.sources.folder import find_media


def test_cameras_own_endings_are_taken_and_synologys_thumbnails_are_not(tmp_path):
    for name in ["a.MPO", "b.HIF", "@eaDir/a.MPO/SYNOPHOTO_THUMB_M.jpg", "trip/@eaDir/c.jpg", "trip/c.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [file.name for file in find_media(tmp_path)] == ["a.MPO", "b.HIF", "trip/c.jpg"]
