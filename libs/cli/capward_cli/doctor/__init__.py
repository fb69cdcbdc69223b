"""`capward doctor`: trying the ways around the boundary on a running mesh."""
