"""GEMMs joined to their collectives, and the one linear forward and backward."""
