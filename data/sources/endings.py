"""What the ending of a file's name says about it."""

from ...models.layout import Kind
from ...storage.addresses import ARCHIVE_ENDINGS

_JPEGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
_PICTURES = (*_JPEGS, ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif")
_VIDEOS = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts")
MEDIA_ENDINGS = _PICTURES + _VIDEOS
SOURCE_ENDINGS = (*MEDIA_ENDINGS, ".pdf")
PACKED_ENDINGS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")

_CAMERA_RAWS = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
_OTHER_PICTURES = (".jxl", ".jp2", ".j2k", ".psd", ".svg", ".tga", ".exr", ".dcm", ".djvu", ".ppm", ".pgm", ".pbm")
_OTHER_VIDEOS = (".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".mxf", ".vob")
_UNREAD = {
    _CAMERA_RAWS + _OTHER_PICTURES: "pictures of its format are not read: convert it to JPEG or PNG",
    _OTHER_VIDEOS: "videos of its format are not read: convert it to MP4",
    PACKED_ENDINGS: "it is compressed as a whole, and cannot be read in place: decompress it",
    ARCHIVE_ENDINGS: "an archive within an archive is not opened: unpack the outer one",
}


def kind_by_name(name: str) -> Kind:
    return "video" if name.lower().endswith(_VIDEOS) else "image"


def why_unread(name: str) -> str | None:
    """The cause, for a file that holds media or may, and so must not be passed over like a caption."""
    return next((cause for endings, cause in _UNREAD.items() if name.lower().endswith(endings)), None)
