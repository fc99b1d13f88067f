"""Reading a trace: checking its chain, deciding its records again, and finding one of them."""
