"""Users' files of records, as they really save them."""
