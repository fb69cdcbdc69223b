"""Reading packs in Cordum's format. Installing them is the registry's work."""
