"""How a URL names an object in a bucket, a member of an archive, or a page of a document."""

BUCKET_SCHEMES = ("s3://", "gs://", "az://")
ARCHIVE_ENDINGS = (".zip", ".tar")


def is_bucket(url: str) -> bool:
    return url[:5].lower() in BUCKET_SCHEMES


def member_url(archive_url: str, member: str) -> str:
    return f"{archive_url}#member={member}"


def page_url(document_url: str, page: int) -> str:
    return f"{document_url}#page={page}"
