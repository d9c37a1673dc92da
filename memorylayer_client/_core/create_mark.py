"""In metadata, names the create that made a thread or a resource, where no idempotency key can."""

from typing import Any

CREATE_MARK = "memorylayer_client_create_key"


def without_create_mark(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key != CREATE_MARK}
