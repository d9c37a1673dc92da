"""A limit on requests a minute, counted across both replicas. It is off until a test sets it."""

import time

from memorylayer_server.services.rate_limit.base import (
    RateLimitResult,
    RateLimitService,
    RateLimitServicePluginBase,
)
from memorylayer_server.services.storage import get_storage_backend

from tests.postgresql.plugin.settings import setting

COUNT = """
    INSERT INTO request_counts AS old VALUES ($1, now(), 1) ON CONFLICT (key) DO UPDATE SET
        requests = CASE WHEN now() - old.since < '1 minute' THEN old.requests + 1 ELSE 1 END,
        since = CASE WHEN now() - old.since < '1 minute' THEN old.since ELSE now() END
    RETURNING requests
"""


class RateLimit(RateLimitService):
    def __init__(self, v):
        self._v = v

    async def check_rate_limit(self, key, limit=0, window_seconds=0):
        limit = setting("rate_limit")
        used = await get_storage_backend(self._v).pool.fetchval(COUNT, key) if limit else 0
        # However little is left of the minute, the edition names a whole one.
        return RateLimitResult(used <= limit, limit, max(limit - used, 0), time.time() + 60)

    async def get_usage(self, key):
        pool = get_storage_backend(self._v).pool
        used = await pool.fetchval("SELECT requests FROM request_counts WHERE key = $1", key)
        return used or 0, setting("rate_limit")


class RateLimitPlugin(RateLimitServicePluginBase):
    PROVIDER_NAME = "stand-in"

    def initialize(self, v, logger):
        return RateLimit(v)
