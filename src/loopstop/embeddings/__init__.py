"""The embedding model: `encoders` run it in a `process` of its own, which the `embedder` starts and ends."""
