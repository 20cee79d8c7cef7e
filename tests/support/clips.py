"""Videos drawn by code."""

import base64
import io
from fractions import Fraction

import av
import numpy as np

from tests.support.samples import drawing

LOSSLESS = dict(format="matroska", codec="ffv1", pixel_format="bgr0")


def footage(count, size=(64, 48), first_seed=1000):
    return [drawing(first_seed + index, size) for index in range(count)]


def clip_bytes(frames, rate=1, times_ms=None, format="mp4", codec="libx264", pixel_format="yuv420p", adjust=None):
    """`adjust` may change the stream before it is written."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixel_format
        if times_ms:
            stream.codec_context.time_base = Fraction(1, 1000)
        if adjust:
            adjust(stream)
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
            frame.pts = times_ms[index] if times_ms else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def video(source, **fields):
    """A content part, from frames a second apart, a file's bytes, or a path."""
    if isinstance(source, list):
        source = clip_bytes(source, **LOSSLESS)
    if isinstance(source, bytes):
        source = "data:video/mp4;base64," + base64.b64encode(source).decode()
    return {"type": "video_url", "video_url": {"url": str(source), **fields}}
