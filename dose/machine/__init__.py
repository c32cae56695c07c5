"""The treatment machine, and its fit to measured scans."""
