"""`ktray bench`: measures a server over HTTP, and writes random models to measure with."""
