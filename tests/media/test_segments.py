"""A segment shows the very frames that its whole video shows at those times."""

import io
import tracemalloc
from fractions import Fraction

import av
import pytest
from PIL import Image

from prefill_pool.configs.errors import RequestError
from prefill_pool.media.videos import Video
from prefill_pool.storage.addresses import Segment, parse_part
from prefill_pool.storage.reader import ALLOW_ALL, MediaPolicy, MediaReader, Unreadable, media_name
from tests.media.test_videos import HLG, KINDS, numbered, tagged
from tests.support.clips import LOSSLESS, clip_bytes, footage
from tests.support.mock_s3 import MockS3
from tests.support.packed import write_archive
from tests.support.site import serving


@pytest.fixture
def reader(tmp_path):
    return MediaReader(ALLOW_ALL, tmp_path)


def frames(data, fps=2):
    return list(Video(data, "clip", fps, 768).frames())


def assert_segments_show_the_whole(reader, data, every_s=2):
    (reader.base / "clip").write_bytes(data)
    starts = range(0, int(reader.duration_s("clip") + 0.99), every_s)
    shown = [frame for start in starts for frame in frames(reader.read(f"clip#t={start},{start + every_s}"))]
    assert shown == frames(data)


def with_options(**options):
    return lambda stream: setattr(stream, "options", options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keyframe_every", [7, 250])
def test_in_any_container(reader, kind, keyframe_every):
    data = clip_bytes(numbered(95), 10, adjust=lambda it: setattr(it, "gop_size", keyframe_every), **KINDS[kind])
    assert_segments_show_the_whole(reader, data)


def turned_and_wide(stream):
    stream.set_display_rotation(90, hflip=True)
    stream.codec_context.sample_aspect_ratio = Fraction(4, 3)


ODD_CLIPS = {
    "turned, with wide pixels": lambda: clip_bytes(footage(5), adjust=turned_and_wide),
    "HDR": lambda: tagged(HLG, 9, 18),
    "lossless": lambda: clip_bytes(footage(5), **LOSSLESS),
    "VP8": lambda: clip_bytes(footage(5), format="webm", codec="libvpx"),
    "ProRes": lambda: clip_bytes(footage(5), format="mov", codec="prores", pixel_format="yuv422p10le"),
    "Motion JPEG": lambda: clip_bytes(footage(5), format="avi", codec="mjpeg", pixel_format="yuvj420p"),
    "a late start and a variable rate": lambda: clip_bytes(numbered(5), 30, [500, 600, 3100, 3490, 5400]),
    "open groups": lambda: clip_bytes(numbered(90), 10, adjust=with_options(**{"x264-params": "open-gop=1:keyint=9"})),
    "intra refresh": lambda: clip_bytes(
        footage(80, (160, 48)), 10, adjust=with_options(**{"x264-params": "intra-refresh=1:keyint=10:bframes=0"})
    ),
}


@pytest.mark.parametrize("kind", ODD_CLIPS)
def test_of_any_kind(reader, kind):
    assert_segments_show_the_whole(reader, ODD_CLIPS[kind]())


def test_frames_that_a_trim_has_hidden_stay_hidden(reader):
    with av.open(io.BytesIO(clip_bytes(numbered(60), 10))) as source, av.open(file := io.BytesIO(), "w", "mp4") as copy:
        stream, shift = copy.add_stream_from_template(source.streams[0]), int(1.3 / source.streams[0].time_base)
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream, packet.pts, packet.dts = stream, packet.pts - shift, packet.dts - shift
            copy.mux(packet)
    assert len(frames(file.getvalue())) == 10
    assert_segments_show_the_whole(reader, file.getvalue())


def test_it_is_the_same_file_wherever_its_video_lies(reader, tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_bytes(data := clip_bytes(footage(9)))
    write_archive(tmp_path / "x.zip", {"a.mp4": data})
    with serving(tmp_path) as site, MockS3(monkeypatch) as store:
        store.objects["a.mp4"] = data
        places = ["a.mp4", "x.zip#member=a.mp4", f"{site}/a.mp4?token=SECRET", "s3://bucket/a.mp4"]
        assert len({reader.read(f"{place}#t=2,5") for place in places}) == 1
        assert media_name(f"{places[2]}#t=2,5") == f"{site}/a.mp4#t=2,5"
        with pytest.raises(Unreadable):
            reader.read("s3://bucket/b.mp4#t=2,5")
    with pytest.raises(RequestError, match="media_folders"):
        MediaReader(MediaPolicy(folders=(), hosts=()), tmp_path).read("a.mp4#t=2,5")


def test_times_are_written_as_in_a_media_fragment():
    spellings = {"60,70": (60, 70), "npt:1:00,1:10.5": (60, 70.5), ",5": (0, 5), "1:00:00": (3600,)}
    assert [parse_part(f"#t={text}") for text in spellings] == [Segment(*times) for times in spellings.values()]
    assert Segment(60, 70.5).fragment == "#t=60,70.5" and Segment(0).fragment == "#t=0"


def test_what_cannot_be_shown_is_refused(reader, tmp_path):
    (tmp_path / "a.mkv").write_bytes(data := clip_bytes(footage(9), **KINDS["mkv"]))
    (tmp_path / "cut.mkv").write_bytes(data[: len(data) // 2])
    (tmp_path / "dolby.mov").write_bytes(tagged(HLG, 2, 2, kind="mov").replace(b"hev1", b"dvhe"))
    causes = {"a.mkv#t=9,10": "ends at 9 s", "cut.mkv#t=0,1": "cut short", "dolby.mov#t=1,2": "Dolby Vision"}
    (tmp_path / "png.mov").write_bytes(clip_bytes(footage(2), format="mov", codec="png", pixel_format="rgb24"))
    causes["png.mov#t=1"] = "convert it to H.264"
    for url, cause in (causes | {f"a.mkv#t={it}": "#t=60,70" for it in ("", "5,2", "1m", "1,", "-1")}).items():
        with pytest.raises(RequestError, match=cause) as refusal:
            frames(reader.read(url))
        assert not isinstance(refusal.value, Unreadable)


def test_the_video_is_never_held_whole(reader, tmp_path):
    noise = [Image.effect_noise((160, 120), 64).convert("RGB")] * 400
    (tmp_path / "a.mkv").write_bytes(data := clip_bytes(noise, 10, **LOSSLESS))
    tracemalloc.start()
    reader.read("a.mkv#t=39,40")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(data) / 4
