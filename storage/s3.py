"""What obstore cannot do for S3, and AWS's own library does: profiles, a bucket's region, and listing any key."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .store_faults import NO_CREDENTIALS, Refusal

if TYPE_CHECKING:
    from botocore.session import Session
    from obstore.store import S3Credential

_NOT_FROM_A_PROFILE = ("env", "ec2-credentials-file", "boto-config", "container-role", "iam-role")
_CREDENTIALS_LIFETIME = timedelta(minutes=6)  # obstore asks again when five are left


class S3Bucket:
    """Keys in the environment win over a profile, as with AWS's own tools. Raises ValueError for a faulty profile."""

    def __init__(self, name: str, variables: dict[str, str], timeout_s: float) -> None:
        self._name, self._variables, self._timeout_s = name, variables, timeout_s
        self._profile = self._variable("PROFILE", "DEFAULT_PROFILE")
        self._needs_credentials = not (self._variable("ACCESS_KEY_ID") or self._is_on("SKIP_SIGNATURE"))
        self._credentials: Any = None
        self._is_located = False
        self._client_for = lru_cache(maxsize=1)(self._new_client)
        settings = self._profile_settings() if self._profile or self._needs_credentials else {}
        self._uses_profile = self._needs_credentials and bool(self._profile or _names_credentials(settings))
        self.region: str | None = self._variable("REGION", "DEFAULT_REGION") or settings.get("region")
        self.endpoint: str | None = self._variable("ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT")
        self.endpoint = self.endpoint or settings.get("endpoint_url")

    def store_options(self) -> dict[str, Any]:
        """What obstore needs beyond the environment."""
        provider = self._profile_credentials if self._uses_profile else None
        options = {"region": self.region, "endpoint": self.endpoint, "credential_provider": provider}
        return {name: value for name, value in options.items() if value}

    def locate(self) -> None:
        """Sets `region` to the one that the store names. The store is asked until it has answered once."""
        if self._is_located:
            return
        try:
            with _plain_errors():
                self._client().head_bucket(Bucket=self._name)
        except Refusal as refusal:
            if refusal.status >= 500:
                return
            self.region = refusal.region or self.region
        except OSError:
            return
        self._is_located = True

    def listing(self, prefix: str, after: str | None) -> Iterator[tuple[str, int]]:
        """Each key as it is, with its size. obstore drops a slash at either end, and gives up at a doubled one."""
        request = {"Bucket": self._name, "Prefix": prefix} | ({"StartAfter": after} if after else {})
        request |= {"RequestPayer": "requester"} if self._is_on("REQUEST_PAYER") else {}
        with _plain_errors():
            while True:
                page = self._client().list_objects_v2(**request)
                yield from ((found["Key"], found["Size"]) for found in page.get("Contents", []))
                if not page.get("NextContinuationToken"):
                    return
                request["ContinuationToken"] = page["NextContinuationToken"]

    def _variable(self, *names: str) -> str | None:
        return next(filter(None, (self._variables.get(f"AWS_{name}") for name in names)), None)

    def _is_on(self, name: str) -> bool:
        return (self._variable(name) or "").lower() in ("1", "true", "on", "yes", "y", "requester")

    def _new_session(self) -> "Session":
        """A session is not safe across threads, and never reads its files again."""
        from botocore.session import Session  # It is slow to import, and keys in the environment can do without it.

        if (logger := logging.getLogger("botocore")).level == logging.NOTSET:
            logger.setLevel(logging.ERROR)  # It logs session tokens, and whatever a credential process has printed.
        # An empty variable counts as unset.
        session = Session(profile=self._profile, session_vars={"profile": (None, None, None, None)})
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)  # for speed
        return session

    def _profile_settings(self) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError

        session = self._new_session()
        try:
            settings = session.get_scoped_config()
        except BotoCoreError as error:  # It names only the profile or the file.
            raise ValueError(f"the AWS profile cannot be read: {error}") from None
        for_s3 = session.full_config.get("services", {}).get(settings.get("services"), {}).get("s3", {})
        return {**settings, **for_s3}

    def _profile_credentials(self) -> "S3Credential":
        """The profile's keys. The machine's role never stands in for them, since it would be another identity."""
        fault = f"the AWS profile {self._profile or 'default'} gives no credentials"
        try:
            if not hasattr(self._credentials, "refresh_needed"):  # Plain keys are read again, since tools renew them.
                resolver = self._new_session().get_component("credential_provider")
                for method in _NOT_FROM_A_PROFILE:
                    resolver.remove(method)
                self._credentials = resolver.load_credentials()
            frozen = self._credentials and self._credentials.get_frozen_credentials()
        except Exception as error:  # A credential process may fail in any way, and may print a secret.
            raise OSError(f"{fault} ({type(error).__name__})") from None
        if not frozen:
            raise OSError(fault)
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LIFETIME,
        }

    def _client(self) -> Any:
        if not self._uses_profile:
            return self._client_for(self.region)
        keys = self._profile_credentials()
        return self._client_for(self.region, keys["access_key_id"], keys["secret_access_key"], keys["token"])

    def _new_client(self, region: str | None, *keys: str | None) -> Any:
        """A client that goes where obstore goes, as the same identity, and repeats nothing by itself."""
        from botocore import UNSIGNED
        from botocore.config import Config

        endpoint, is_virtual = self.endpoint, self._is_on("VIRTUAL_HOSTED_STYLE_REQUEST")
        if endpoint and is_virtual:  # obstore takes such an endpoint with the bucket in it.
            endpoint = endpoint.replace(f"://{self._name}.", "://", 1)
        config = Config(
            signature_version=UNSIGNED if self._is_on("SKIP_SIGNATURE") else None,
            s3={"addressing_style": "virtual" if is_virtual else "path"},
            connect_timeout=self._timeout_s,
            read_timeout=self._timeout_s,
            retries={"total_max_attempts": 1},
            ignore_configured_endpoint_urls=True,
            defaults_mode="legacy",  # "auto" would ask the metadata service where this machine is
        )
        trusted = self._variable("CA_BUNDLE") or ssl.get_default_verify_paths().cafile
        names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        client = self._new_session().create_client(
            "s3", region, endpoint_url=endpoint, verify=trusted, config=config, **dict(zip(names, keys, strict=False))
        )
        client.meta.events.register("response-received.s3", _raise_refusal)
        return client


def _names_credentials(settings: dict[str, Any]) -> bool:
    return any(name.startswith(("aws_access_key", "credential_", "role_", "sso_", "login_")) for name in settings)


def _raise_refusal(parsed_response: dict[str, Any] | None, **_: object) -> None:
    """This comes before botocore follows a redirect, which it does without end where the store names no region."""
    if parsed_response and (status := parsed_response["ResponseMetadata"]["HTTPStatusCode"]) >= 300:
        error, headers = parsed_response.get("Error", {}), parsed_response["ResponseMetadata"]["HTTPHeaders"]
        raise Refusal(status, error.get("Code") or "", headers.get("x-amz-bucket-region") or error.get("Region"))


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Puts botocore's errors into obstore's words, so that one diagnosis serves both."""
    from botocore import exceptions, parsers

    try:
        yield
    except exceptions.NoCredentialsError:
        raise OSError(NO_CREDENTIALS) from None
    except exceptions.SSLError as error:
        raise OSError("InvalidCertificate" if "CERTIFICATE_VERIFY" in str(error) else "HTTP error") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
        raise OSError(f"HTTP error: {error.kwargs.get('error')}") from None
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise ValueError(f"its store is not set up: {type(error).__name__}") from None
    except (parsers.ResponseParserError, KeyError):
        raise OSError("no listing") from None
