"""Running a whole mesh on one machine, and preparing one for containers."""
