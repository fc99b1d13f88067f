"""The entries that live lists get at run time."""
