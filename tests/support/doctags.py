"""Pages from answers that a test writes."""

from prefill_pool.data.doctags.page import Page
from prefill_pool.data.rows import Row

AT = "<loc_10><loc_20><loc_400><loc_90>"


def page(text, number=1, finish_reason="stop", **fields):
    choice = {"message": {"content": text}, "finish_reason": finish_reason, **fields}
    return Page.read(Row("a.pdf", "", "", page=number), {"error": None, "response": {"body": {"choices": [choice]}}})
