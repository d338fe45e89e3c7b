"""A GPU stage's dealings with experts in host memory: calling the shards, streaming and caching."""
