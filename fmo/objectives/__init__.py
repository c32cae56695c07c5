"""The objective families, as functions of dose."""
