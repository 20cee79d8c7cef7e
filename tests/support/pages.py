"""A document's page as the model gets it."""

from prefill_pool.media.pages import shown_by
from prefill_pool.media.pictures import Picture
from prefill_pool.storage.content import Content
from prefill_pool.storage.origins import Lease

SQUARE = "0 0 1 rg 0 0 306 396 re f"  # the lower left quarter, in blue
BLUE, WHITE = (0, 0, 255), (255, 255, 255)
FORM = "/Subtype/Form/BBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"


def page_file(document, page=None):
    content = document if isinstance(document, Content) else Content(document, "")
    return shown_by(Lease(content, page=page), "x").content.data


def pixels(document, page=None):
    (picture := next(Picture(page_file(document, page), "x").frames())).info.clear()  # which `==` would compare
    return picture


def quarters(picture):
    """Upper left, upper right, lower left, lower right."""
    return [picture.getpixel((picture.width * x // 4, picture.height * y // 4)) for y in (1, 3) for x in (1, 3)]
