"""One spelling for what people type: labels, dates, patient ids and subgroups."""
