"""What a test has switched on. It is read anew each time, so that no server has to restart."""

import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path


def setting(name):
    return json.loads(Path(os.environ["STAND_IN_SETTINGS"]).read_text()).get(name, 0)


def on_second_replica(name):
    return setting(name) if os.environ["STAND_IN_REPLICA"] == "1" else 0


def now():
    """This replica's clock."""
    return datetime.now(UTC) + timedelta(seconds=on_second_replica("skew"))
