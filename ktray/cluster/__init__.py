"""Everything that touches Ray: deployments, actors and the embedded cluster."""
