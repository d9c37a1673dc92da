"""The measurements in docs/performance.md. `scripts/speed` and `scripts/campaign` run them."""
