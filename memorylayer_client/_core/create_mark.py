"""The metadata key that records which call created a thread or a resource.

Where the server takes no idempotency key, a retry finds its first attempt's work by this mark.
"""

from typing import Any

CREATE_MARK = "memorylayer_client_create_key"


def without_create_mark(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key != CREATE_MARK}
