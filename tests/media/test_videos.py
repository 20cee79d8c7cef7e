import io
import math
import struct
import subprocess
import sys
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from prefill_pool.configs.errors import RequestError
from prefill_pool.media.corrections import correction_of
from prefill_pool.media.videos import Video, sample
from tests.support.clips import LOSSLESS, clip_bytes, footage
from tests.support.samples import drawing, file_bytes

KINDS = {
    "mp4": dict(format="mp4", codec="libx264"),
    "mov": dict(format="mov", codec="libx265"),
    "webm": dict(format="webm", codec="libvpx-vp9"),
    "mkv": dict(format="matroska", codec="libx264"),
    "avi": dict(format="avi", codec="mpeg4"),
    "avi with reordered frames": dict(format="avi", codec="libx264"),
    "ts": dict(format="mpegts", codec="libx264"),
}
STEP = 20


def numbered(count):
    """Each frame spells its number in two levels of grey, which survive lossy coding."""
    digits = (np.array([divmod(number, 12)], np.uint8) * STEP + 10 for number in range(count))
    return [Image.fromarray(pair).resize((64, 48), Image.Resampling.NEAREST).convert("RGB") for pair in digits]


def numbers_shown(data, fps=1, max_frames=64):
    pairs = (np.asarray(frame)[24, [16, 48], 1] for frame in Video(data, "clip", fps, max_frames).frames())
    return [int(high // STEP * 12 + low // STEP) for high, low in pairs]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keyframe_every", [7, 250])
def test_each_frame_is_the_one_shown_at_its_time(kind, keyframe_every):
    data = clip_bytes(
        numbered(100), 30, adjust=lambda stream: setattr(stream, "gop_size", keyframe_every), **KINDS[kind]
    )
    assert numbers_shown(data) == [0, 30, 60, 90]
    assert numbers_shown(data, fps=4, max_frames=8) == [0, 15, 30, 45, 60, 75, 90]
    assert numbers_shown(data, fps=30, max_frames=100) == list(range(100))


def test_a_rate_of_29_97_shows_the_frame_before():
    assert numbers_shown(clip_bytes(numbered(100), Fraction(30000, 1001)), fps=0.5) == [0, 59]


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_variable_rate_and_a_late_start_are_sampled_by_time(kind):
    times_ms = [500 + time for time in (0, 100, 200, 2500, 2990, 3010, 3900, 4100)]
    assert numbers_shown(clip_bytes(numbered(8), 30, times_ms, **KINDS[kind]))[:5] == [0, 2, 2, 4, 6]


@pytest.mark.parametrize("kind", KINDS)
def test_one_frame_is_a_video(kind):
    assert numbers_shown(clip_bytes(numbered(6)[5:], 30, **KINDS[kind])) == [5]


@pytest.mark.parametrize("claimed_ms", [1.0, 1e7])
def test_a_wrong_length_in_the_header_changes_nothing(claimed_ms):
    data = clip_bytes(numbered(30), 10, **KINDS["mkv"])
    true_length = b"\x44\x89\x88" + struct.pack(">d", 3000)
    assert true_length in data
    assert numbers_shown(data.replace(true_length, true_length[:3] + struct.pack(">d", claimed_ms))) == [0, 10, 20]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(degrees, mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    clip = Video(clip_bytes([drawing(1)], format="mov", codec="png", pixel_format="rgb24", adjust=turn), "clip", 1, 1)
    wanted = np.rot90(np.asarray(drawing(1)), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.array_equal(next(clip.frames()), wanted) and clip.size == wanted.shape[1::-1]


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv420p10le"])
def test_colours_are_those_that_were_filmed(pixel_format):
    data = clip_bytes([Image.new("RGB", (64, 48), (240, 30, 10))], pixel_format=pixel_format)
    np.testing.assert_allclose(next(Video(data, "clip", 1, 1).frames()).getpixel((9, 9)), (240, 30, 10), atol=4)


@given(st.floats(0.01, 5000), st.floats(0, 5000), st.sampled_from([0.3, 1, 2, 30]), st.integers(1, 100))
def test_a_longer_cut_takes_no_frame_that_the_shorter_passed_over(duration_s, more_s, fps, max_frames):
    short, long = sample(duration_s, fps, max_frames), sample(duration_s + more_s, fps, max_frames)
    assert 1 <= long.count <= max_frames and math.log2(long.stride_s * fps) == pytest.approx(
        round(math.log2(long.stride_s * fps))
    )
    assert {time_s for time_s in long.times_s if time_s < duration_s - 1e-3} <= set(short.times_s)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "it is empty"),
        (file_bytes(drawing(1)), "not a whole MP4"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a whole MP4"),
        (clip_bytes(footage(9))[:900], "not a whole MP4"),
    ],
    ids=["empty", "a picture", "a playlist", "cut"],
)
def test_what_is_no_video_is_named(data, cause):
    with pytest.raises(RequestError, match=f"cannot read clip.mp4: .*{cause}"):
        list(Video(data, "clip.mp4", 1, 8).frames())


def test_a_download_that_broke_off_is_not_taken_for_a_shorter_clip(tmp_path):
    (tmp_path / "plain.mp4").write_bytes(clip_bytes(footage(30)))
    with (
        av.open(tmp_path / "plain.mp4") as source,
        av.open(tmp_path / "web.mp4", "w", options={"movflags": "faststart"}) as web,
    ):
        stream = web.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            web.mux(packet)
    with pytest.raises(RequestError, match="cut short"):
        list(Video((tmp_path / "web.mp4").read_bytes()[:-2000], "clip", 1, 64).frames())


class Pipe:
    """A writer cannot go back in it to fill in lengths, as in a live recording."""

    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data


def streamed(data, format, **options):
    with av.open(io.BytesIO(data)) as source, av.open(pipe := Pipe(), "w", format=format, options=options) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            copy.mux(packet)
    return pipe.data


def twenty_seconds(kind):
    return clip_bytes(footage(20), adjust=lambda stream: setattr(stream, "gop_size", 4), **KINDS[kind])


WHOLE_CLIPS = {
    **{kind: partial(twenty_seconds, kind) for kind in ("mkv", "webm", "avi", "ts")},
    "live webm": lambda: streamed(twenty_seconds("webm"), "webm", live="1"),
    "live avi": lambda: streamed(twenty_seconds("avi"), "avi"),
    "m2ts": lambda: streamed(twenty_seconds("ts"), "mpegts", mpegts_m2ts_mode="1"),
    "mp4 in fragments": lambda: streamed(twenty_seconds("mp4"), "mp4", movflags="frag_keyframe+empty_moov"),
}


@pytest.mark.parametrize("kind", WHOLE_CLIPS)
def test_a_part_of_a_clip_is_refused_in_any_container(kind):
    whole = WHOLE_CLIPS[kind]()
    assert Video(whole, "clip", 1, 64).sampling.duration_s == 20 and not correction_of(whole)
    for length in (len(whole) * tenths // 10 | 1 for tenths in (5, 6, 7)):
        for part in (whole[:length], whole[:length].ljust(len(whole), b"\0")):
            with pytest.raises(RequestError, match="cannot read clip: it is cut short"):
                _ = Video(part, "clip", 1, 64).sampling
            assert correction_of(part) == "cut short"


def test_a_matroska_file_that_stops_between_clusters_is_cut_short():
    whole = twenty_seconds("mkv")
    with pytest.raises(RequestError, match="cut short"):
        numbers_shown(whole[: whole.rindex(b"\x1f\x43\xb6\x75")])


@pytest.mark.parametrize("kind", ["mkv", "avi"])
def test_a_clip_with_all_its_frames_is_read_whatever_its_end(kind):
    whole = clip_bytes(numbered(3), **KINDS[kind])
    for data in (whole[:-5], whole + bytes(99), whole + b"a trailer"):
        assert numbers_shown(data) == [0, 1, 2] and not correction_of(data)


def tagged(colours, primaries, transfer, kind="mp4"):
    def tag(stream):
        stream.codec_context.color_primaries, stream.codec_context.color_trc = primaries, transfer

    stripes = Image.fromarray(np.rint(np.array([colours]) * 255).astype("u1")).resize(
        (64, 48), Image.Resampling.NEAREST
    )
    return clip_bytes([stripes] * 4, pixel_format="yuv420p10le", adjust=tag, **KINDS[kind])


# These are paper white, the sRGB colour (220, 20, 20), a grey of 18% and a highlight, as ITU-R BT.2100 codes them.
PQ = [(0.58,) * 3, (0.5, 0.309, 0.228), (0.413,) * 3, (0.75,) * 3]
HLG = [(0.75,) * 3, (0.65, 0.245, 0.142), (0.436,) * 3, (1,) * 3]


@pytest.mark.parametrize("kind", ["mp4", "mov", "mkv", "ts"])
@pytest.mark.parametrize("transfer, colours", [(16, PQ), (18, HLG)], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped(transfer, colours, kind):
    data = tagged(colours, 9, transfer, kind=kind)
    shown = np.asarray(next(Video(data, "clip", 1, 1).frames()))[24, 8::16]
    np.testing.assert_allclose(shown, [(240,) * 3, (220, 20, 20), (118,) * 3, (254,) * 3], atol=12)
    assert shown[3, 1] > shown[0, 1] + 8 and correction_of(data) == "sRGB"


@pytest.mark.parametrize("primaries, transfer", [(1, 1), (5, 6), (6, 6), (1, 13)])
def test_sdr_keeps_its_pixels_and_its_digest(primaries, transfer):
    data, untagged = tagged(PQ, primaries, transfer), tagged(PQ, 2, 2)
    assert list(Video(data, "clip", 1, 1).frames()) == list(Video(untagged, "clip", 1, 1).frames())
    assert not correction_of(data)


def test_dolby_vision_is_refused_unless_it_is_also_plain_hdr():
    only, also = (tagged(HLG, *codes, kind="mov").replace(b"hev1", b"dvhe") for codes in [(2, 2), (9, 18)])
    assert Video(also, "clip", 1, 1).size == (64, 48)
    with pytest.raises(RequestError, match="Dolby Vision"):
        _ = Video(only, "clip", 1, 1).size


def test_memory_does_not_follow_the_number_of_frames(tmp_path):
    script = """
import pathlib, sys
from prefill_pool.media.videos import Video
count = sum(1 for _ in Video(pathlib.Path(sys.argv[1]).read_bytes(), "clip", 30, 768).frames())
print(count, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    peaks_kib = []
    for count in (15, 120):  # held at once, the further frames would take over 90 MB
        (tmp_path / "clip").write_bytes(clip_bytes([drawing(1, (640, 480))] * count, 30, codec="mpeg4"))
        seen, peak_kib = map(int, subprocess.check_output([sys.executable, "-c", script, tmp_path / "clip"]).split())
        assert seen == count
        peaks_kib.append(peak_kib)
    assert peaks_kib[1] - peaks_kib[0] < 30_000


def test_lossless_frames_keep_their_pixels():
    frames = Video(clip_bytes(footage(3), **LOSSLESS), "clip", 1, 8).frames()
    assert [frame.tobytes() for frame in frames] == [frame.tobytes() for frame in footage(3)]


def test_a_clip_with_intra_refresh_shows_the_frames_of_a_plain_decoding():
    options = {"x264-params": "intra-refresh=1:keyint=10:bframes=0:scenecut=0"}
    data = clip_bytes(footage(60, (160, 48)), 10, adjust=lambda stream: setattr(stream, "options", options))
    every_frame = list(Video(data, "clip", 10, 64).frames())
    assert list(Video(data, "clip", 1, 64).frames()) == every_frame[::10]


@pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
def test_an_avi_with_b_frames_shows_them_in_order(codec):
    options = {"bf": "2"} | ({"qmin": "1", "qmax": "1"} if codec == "mpeg4" else {})  # or it blurs the numbers
    data = clip_bytes(
        numbered(40), 10, format="avi", codec=codec, adjust=lambda stream: setattr(stream, "options", options)
    )
    assert numbers_shown(data, fps=10) == list(range(40))
    assert numbers_shown(data, fps=2) == list(range(0, 40, 5))


def test_joined_transport_streams_are_not_shuffled_together():
    with pytest.raises(RequestError, match="clock starts again"):
        numbers_shown(clip_bytes(numbered(9), format="mpegts") * 2)
