"""The readers of annotation formats, and all that a custom reader needs to import.

A reader is a module. Setting `data.reader` to the name of an importable module uses it instead of the built-in readers.
The module defines:

- `detect_dataset(path, config)`, which returns a `DatasetSource`, or None if `path` is not in the reader's format.
  `path` is the DATA argument, a directory or a file. After None, the function is called for the directories up to two
  levels below it. `config` is the `data` section of the config.
- Optionally `LAYOUT`, a one-line description of the expected files, which is shown if nothing is detected.

`DatasetSource.splits` maps each split name (`train`, `val`, `test`) to a function that yields a `Record` per image, in
a deterministic order. Its one argument is a `collections.Counter`, in which it may count skipped items by description.
A record has a name that is unique in its split, the image as a `Path` or as bytes, and `Annotations`. Boxes are four
corners in the pixels of the displayed image, after any EXIF rotation, and class IDs index `DatasetInfo.class_names`.

A reader never writes to the data set, and opens an image only if the annotations need its size. The package decodes and
checks the images, drops zero-area boxes, pairs infrared images, holds out a validation set and caches the records.
`TextTable` parses files of numbers, with errors that name the file and the line. For other invalid input, a reader
raises `sgf_jax.errors.UserError`.
"""

from sgf_jax.boxes.corners import boxes_to_corners
from sgf_jax.datasets.source import DatasetInfo, DatasetSource
from sgf_jax.media.files import find_images
from sgf_jax.media.text_tables import TextTable
from sgf_jax.structures import Annotations, Record

__all__ = ["Annotations", "DatasetInfo", "DatasetSource", "Record", "TextTable", "boxes_to_corners", "find_images"]
