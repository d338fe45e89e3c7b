"""`ktray ktransformers`: runs a command line that was written for KTransformers' server."""
