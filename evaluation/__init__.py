"""Methods compared over a cohort: runs, statistics and the result cache."""
