"""Validation and encoding of tables whose rows are grouped into tasks, and loaders for public data sets."""

from taskzoo.datasets.errors import DataError
from taskzoo.datasets.loaders import load, load_frame, names
from taskzoo.datasets.task_data import TaskData
from taskzoo.datasets.task_sums import TaskSums

__all__ = ["DataError", "TaskData", "TaskSums", "load", "load_frame", "names"]
