"""Sites that list their cases in a CSV, TSV or XLSX table."""
