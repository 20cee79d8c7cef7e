"""The uuid that the middleware gives a picture: its item digest, signed together with the request's salt.

vLLM files all that it caches about a picture under its uuid, which is also all that a connector is told. The signature
keeps the salts apart there, and keeps a client from writing a uuid that the connector would believe.
"""

import hmac
import re

from .schema.keys import digest


def ticket_for(item_digest: str, salt: str, secret: str) -> str:
    signature = digest("ticket", secret, salt.encode(errors="surrogatepass"), item_digest)
    return f"prefill-pool-{item_digest}-{signature}"


def item_digest_in(identifier: str, salt: str, secret: str) -> str | None:
    """None for anything but a ticket that was issued under this salt."""
    parsed = re.fullmatch(r"(?:uuid:)?(prefill-pool-([0-9a-f]{64})-[0-9a-f]{64})", identifier)  # newer vLLMs prefix it
    return parsed[2] if parsed and hmac.compare_digest(parsed[1], ticket_for(parsed[2], salt, secret)) else None
