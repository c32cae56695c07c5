"""Generated anatomy, and variations of real patients."""
