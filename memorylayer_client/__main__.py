"""`python -m memorylayer_client`."""

import sys

from ._extras import needs_extra

if __name__ == "__main__":
    try:
        with needs_extra("cli"):
            from ._cli.main import main
    except ImportError as error:
        sys.exit(f"error: {error}")
    sys.exit(main())
