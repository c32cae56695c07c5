"""The methods that choose beams."""
