"""The location of the cache for prepared records and compiled programs."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Returns the directory in the environment variable `SGF_CACHE`, or else the platform's user cache directory."""
    return Path(os.environ.get("SGF_CACHE") or platformdirs.user_cache_dir("sgf-jax")).expanduser()
