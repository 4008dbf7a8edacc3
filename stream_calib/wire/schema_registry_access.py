"""How a Schema Registry is reached: its address, its credentials and their renewal."""

import time
from math import inf
from typing import Any
from urllib.parse import unquote, urlsplit

from stream_calib.errors import Unavailable, UsageError
from stream_calib.settings import SchemaRegistrySettings
from stream_calib.user_functions import load_function

_RENEW_AFTER_SHARE = 0.8


class BearerTokens:
    """A fixed token, or those of a provider, each renewed well before it expires."""

    def __init__(self, settings: SchemaRegistrySettings) -> None:
        self._settings = settings
        name = settings.token_provider
        self._provider = load_function("schema_registry.token_provider", name) if name else None
        self._token = settings.token.get_secret_value() if settings.token else ""
        self._renew_at = -inf
        self._was_reused = False

    def fields(self, address: str) -> dict[str, str]:
        """What the client sends with its next request."""
        now = time.time()
        self._was_reused = now < self._renew_at
        if self._provider and not self._was_reused:
            try:
                self._token, expiry = self._provider(address)[:2]
                self._renew_at = now + _RENEW_AFTER_SHARE * (expiry - now)
            except Exception as error:  # Its text is dropped, since it can hold a secret.
                raise Unavailable(
                    "schema_registry.token_provider gave no token and expiry "
                    f"({type(error).__name__})."
                ) from None
        pool = self._settings.identity_pool
        return {
            "bearer.auth.token": self._token,
            "bearer.auth.logical.cluster": self._settings.logical_cluster or "",
        } | ({"bearer.auth.identity.pool.id": pool} if pool else {})

    def discard(self) -> bool:
        """Drop a token that was refused; return whether a new one could fare better."""
        self._renew_at = -inf
        return self._was_reused


def client_options(
    settings: SchemaRegistrySettings, tokens: BearerTokens | None
) -> tuple[dict[str, Any], str]:
    """The client's options, and an address that is safe to show."""
    urls = [urlsplit(url.strip()) for url in settings.url.split(",")]
    bare = [url._replace(netloc=url.netloc.rpartition("@")[2]) for url in urls]
    shown = ",".join(f"{url.scheme}://{url.hostname}:{url.port or ''}".rstrip(":") for url in bare)
    options: dict[str, Any] = {
        # Without the credentials, which the HTTP library would log.
        "url": ",".join(url.geturl() for url in bare),
        "timeout": settings.timeout / 1000,
        "max.retries": 1,
        "retries.wait.ms": 100,
    }
    if (
        sum(
            map(
                bool, (urls[0].username, settings.username, settings.token, settings.token_provider)
            )
        )
        > 1
    ):
        raise ValueError
    if urls[0].username:
        options["basic.auth.user.info"] = unquote(f"{urls[0].username}:{urls[0].password or ''}")
    elif settings.username:
        password = settings.password.get_secret_value() if settings.password else ""
        options["basic.auth.user.info"] = f"{settings.username}:{password}"
    if tokens:
        options |= {
            "bearer.auth.credentials.source": "CUSTOM",
            "bearer.auth.custom.provider.function": lambda _: tokens.fields(shown),
            "bearer.auth.custom.provider.config": {},
        }
    elif settings.logical_cluster or settings.identity_pool:
        raise UsageError(
            "schema_registry.logical_cluster and identity_pool go with a bearer token. "
            "Set schema_registry.token_provider, or remove them."
        )
    files = {"ca": settings.ca_file, "certificate": settings.certificate_file}
    for name, path in (files | {"key": settings.key_file}).items():
        if path:
            options[f"ssl.{name}.location"] = str(path)
    return options, shown
