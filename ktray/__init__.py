"""ktray serves Mixture-of-Experts models from a few GPUs and a lot of host memory."""
