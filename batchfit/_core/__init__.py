"""What users pass in and get back: options, results, reports and errors."""
