device: cuda
cache_mb: 4000
