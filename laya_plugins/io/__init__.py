"""Reading files of records, in the formats that spreadsheets and data tools write."""
