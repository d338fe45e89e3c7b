"""Model families, and the blocks they share."""
