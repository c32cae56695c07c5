"""What `make gpu-check` runs. It needs neither Ray, Hydra, SimpleITK nor any data."""
