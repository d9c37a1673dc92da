import uuid

import pytest


@pytest.fixture
def workspace():
    """One that does not exist, on either edition."""
    return f"w{uuid.uuid4().hex[:12]}"
