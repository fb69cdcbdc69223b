"""Run jobs with plain functions. It speaks CAP, so it works beside SDK workers."""

from capward.worker._job import CancelledError, FinalError, Job, RetryableError
from capward.worker._worker import Worker

__all__ = ["CancelledError", "FinalError", "Job", "RetryableError", "Worker"]
