"""Tasks, beam selectors, plans and dose metrics."""
