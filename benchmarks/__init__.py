"""Speed measurements. Run them with nothing else running; see docs/performance.md."""
