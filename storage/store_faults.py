"""Why a call to an object store failed, in words that hold no secret.

The client's own messages quote the endpoint and the store's answer, either of which may hold a secret. So they are only
searched for a cause, and never passed on.
"""

import re
from typing import NamedTuple

NO_CREDENTIALS = "there are no credentials in the environment or a profile, and no cloud machine's role answers"

_CREDENTIAL_SERVICES = ("/latest/api/token", "/computeMetadata/", "/metadata/identity/")
_REGION_CODES = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")  # A HEAD gets no code.
_RIGHTS = {
    "list": "the right to list (s3:ListBucket)",
    "write": "the right to write (s3:PutObject)",
    "read": "the right to read (s3:GetObject), or to list (s3:ListBucket), without which an absent key is denied too",
}


class Changed(ValueError):
    def __str__(self) -> str:
        return "it changed while it was being read"


class Refusal(OSError):
    """A store has answered with an error."""

    def __init__(self, status: int, code: str, region: str | None = None) -> None:
        self.status = status
        self.code = code if re.fullmatch("[A-Za-z]{1,40}", code) else ""
        self.region = region if re.fullmatch("[A-Za-z0-9-]{1,63}", region or "") else None  # It goes into a host name.


class Fault(NamedTuple):
    cause: str
    status: int  # of its StorageError
    lacks_credentials: bool = False
    may_be_elsewhere: bool = False  # in another region


def diagnose(error: Exception, verb: str, key: str) -> Fault:
    text = str(error)
    if isinstance(error, Refusal):
        return _explain(error, verb)
    if answered := re.search(r"non-2xx status code: (\d{3})", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return _explain(Refusal(int(answered[1]), code[1] if code else ""), verb)
    if isinstance(error, FileNotFoundError):
        return Fault("no such key", 404)
    if profile := re.search(r"the AWS profile .{1,100}? gives no credentials( \(\w+\))?", text):
        return Fault(f"{profile[0]}: log in again, or check ~/.aws", 502, lacks_credentials=True)
    if text == NO_CREDENTIALS or any(path in text and path not in key for path in _CREDENTIAL_SERVICES):
        return Fault(NO_CREDENTIALS, 502, lacks_credentials=True)
    if "redirect without LOCATION" in text:
        return _explain(Refusal(301, ""), verb)
    if re.search("EmptySegment|BadSegment", text):
        return Fault("a key there has a doubled slash, a control character, or . or .. as a folder", 400)
    if "InvalidCertificate" in text:
        return Fault("the store's TLS certificate is not trusted", 400)
    if "HttpError" not in text and "HTTP error" not in text:
        return Fault("the store's answer makes no sense: check the endpoint", 400)
    known = re.search("connection refused|connection reset|timed ?out|dns error", text, re.IGNORECASE)
    return Fault("the store is unreachable" + (f" ({known[0].lower()})" if known else ""), 502)


def _explain(refusal: Refusal, verb: str) -> Fault:
    status, code = refusal.status, refusal.code
    answer = f"{status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Fault("no such bucket", 404)
    if code in ("InvalidObjectState", "BlobArchived"):
        return Fault(f"it is archived, as in Glacier, and must be restored first ({answer})", 400)
    if status == 404:
        return Fault("no such key", 404)
    if status == 403 and code in ("", "AccessDenied") and verb in _RIGHTS:
        return Fault(f"access is denied ({answer}): the credentials are wrong, or lack {_RIGHTS[verb]}", 400)
    if status in (401, 403):
        return Fault(f"access is denied ({answer}): check the credentials", 400)
    if status == 416:  # the object has become shorter
        raise Changed from None
    if status == 429 or code in ("SlowDown", "ServerBusy"):
        return Fault(f"the store keeps throttling requests ({answer})", 502)
    if status in (301, 307):
        return Fault("the bucket is in another region: set AWS_REGION", 400, may_be_elsewhere=True)
    if status >= 500 or status == 408 or code == "RequestTimeout":
        return Fault(f"the store answered {answer}", 502)
    return Fault(f"the store answered {answer}", 400, may_be_elsewhere=status == 400 and code in _REGION_CODES)
