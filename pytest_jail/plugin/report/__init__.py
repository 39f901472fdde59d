"""What a run says of its jails: the record on each report, the header, the summary and the JSON report."""
