topics:
  job.mail.*: {timeout_seconds: 120, max_retries: 0}
