# Everything in one process, without Ray.
backend: inline
