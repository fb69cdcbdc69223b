"""What travels between parties: packets, subjects, names, limits and file formats."""
