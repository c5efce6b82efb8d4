"""Parses delimited text files of numbers, with size limits and with errors that name the file and the line."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import numpy as np
from jaxtyping import Bool, Float

from sgf_jax.errors import UserError

MAX_OBJECTS = 100_000  # per image
MAX_IMAGE_FILE_MEGABYTES = 32  # for a file with one image's annotations
MAX_SPLIT_FILE_MEGABYTES = 1024  # for a file with many images' annotations
MAX_NUMBER = 1e9  # the bound on the magnitude of any parsed number

_MAX_QUOTED_CHARACTERS = 100  # of a row, in an error message
_NUMBER_WITH_THOUSANDS_COMMA = re.compile(r"(?<![\d.])[1-9]\d{0,2},\d{3}(?!\d)")
_NUMBER_WITH_THOUSANDS_DOT = re.compile(r"(?<![\d.])[1-9]\d?\.\d{3}(?![\d.])")  # up to 99,999 pixels
_NUMBER_WITH_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_INTEGER_BELOW_1000 = re.compile(r"[-+]?\d{1,3}")


def read_bytes(path: Path, max_megabytes: int) -> bytes:
    """Returns a file's content. Raises a `UserError` if it is missing or larger than `max_megabytes`."""
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    byte_count = path.stat().st_size
    if byte_count > max_megabytes << 20:
        raise UserError(
            f"{path} has {byte_count >> 20} MB, but the limit for this file type is {max_megabytes} MB. Split the file."
        )
    return path.read_bytes()


def read_text(path: Path, max_megabytes: int = MAX_IMAGE_FILE_MEGABYTES) -> str:
    """Returns a UTF-8 file's text, without any byte order mark."""
    try:
        return read_bytes(path, max_megabytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line_number}: this is not UTF-8 text. Save it as UTF-8.") from error


def create_object_limit_error(location: object) -> UserError:
    """Returns the error for an image at `location` that has more than `MAX_OBJECTS` objects."""
    return UserError(
        f"{location} has more objects than the limit of {MAX_OBJECTS:,} per image. Split the image into tiles."
    )


class TextTable(NamedTuple):
    """The non-blank rows of a text file whose cells are delimited by commas, semicolons, tabs or spaces.

    A `row` parameter is an index into `texts`. A `problem` parameter is the rest of an error message that begins with
    the quoted row, such as "has a negative width", without a final period.

    Attributes:
        path: The file, for error messages.
        texts: Each row, without surrounding whitespace and trailing delimiters.
        line_numbers: Each row's line in the file, counted from 1.
    """

    path: Path
    texts: Sequence[str]
    line_numbers: Sequence[int]

    @classmethod
    def read(cls, path: Path, *, is_per_image: bool = True) -> Self:
        """Returns a file's rows. `is_per_image` selects the limits for one image's annotations, or for a split's."""
        content = read_text(path, MAX_IMAGE_FILE_MEGABYTES if is_per_image else MAX_SPLIT_FILE_MEGABYTES)
        texts: list[str] = []
        line_numbers = []
        for line_number, line in enumerate(io.StringIO(content, newline=None), start=1):
            text = line.strip().rstrip(",; \t")
            if not text:
                continue
            if is_per_image and len(texts) == MAX_OBJECTS:
                raise create_object_limit_error(path)
            texts.append(text)
            line_numbers.append(line_number)
        return cls(path, texts, line_numbers)

    def select(self, row_indices: Sequence[int]) -> "TextTable":
        """Returns a table of these rows, which keep their line numbers."""
        texts = [self.texts[row] for row in row_indices]
        line_numbers = [self.line_numbers[row] for row in row_indices]
        return TextTable(self.path, texts, line_numbers)

    def format_location(self, row: int) -> str:
        """Returns "PATH, line N"."""
        return f"{self.path}, line {self.line_numbers[row]}"

    def raise_row_error(self, row: int, problem: str) -> NoReturn:
        """Raises a `UserError` with the row's location, its text and `problem`."""
        raise UserError(f"{self.format_location(row)}: {self.texts[row][:_MAX_QUOTED_CHARACTERS]!r} {problem}.")

    def check_rows(self, is_valid: Bool[np.ndarray, " rows"], problem: str) -> None:
        """Raises a `UserError` for the first row where `is_valid` is false."""
        if not is_valid.all():
            self.raise_row_error(int(is_valid.argmin()), problem)

    def parse_numbers(self, columns: str, *, column_indices: range | None = None) -> Float[np.ndarray, "rows columns"]:
        """Returns the rows as finite numbers, or raises a `UserError` for the first row that is malformed.

        Args:
            columns: The comma-separated column names. They determine the column count and appear in error messages.
            column_indices: Selects those columns, if rows have other cells too. Negative indices count from the end.
        """
        column_count = columns.count(",") + 1
        problem = f"should have {column_count} numbers: {columns}"
        return self._parse_lines(self._normalize_delimiters(), column_count, problem, column_indices=column_indices)

    def check_thousands_dots(self, columns: slice) -> None:
        """Raises a `UserError` if every dot in the pixel coordinates in `columns` may be a thousands separator.

        In many locales, spreadsheets save 3105 as 3.105. A single row that cannot have been written that way shows
        that the file's dots are decimal points, unless the file also has decimal commas.
        """
        if not any(map(_NUMBER_WITH_THOUSANDS_DOT.search, self.texts)):
            return
        self._check_mixed_decimal_marks(columns)
        ambiguous_rows = []
        for row, line in enumerate(self._normalize_delimiters()):
            cells = line.split()[columns]
            dotted_cells = [cell for cell in cells if _NUMBER_WITH_THOUSANDS_DOT.fullmatch(cell.removeprefix("-"))]
            if _has_decimal_points(cells, dotted_cells):
                return
            if dotted_cells:
                ambiguous_rows.append(row)
        if ambiguous_rows:
            self.raise_row_error(
                ambiguous_rows[0],
                "has a dot that may mark thousands or decimals. Save the numbers without a thousands separator, or "
                "with four decimals",
            )

    def group_by_column_count(self, columns: str) -> Iterator[tuple["TextTable", Float[np.ndarray, "rows width"]]]:
        """Yields each block of consecutive rows with equal column counts, as a table and as numbers.

        `columns` describes the valid columns, for error messages.
        """
        lines = self._normalize_delimiters()
        problem = f"should be numbers: {columns}"
        for column_count, group in itertools.groupby(range(len(lines)), key=lambda row: len(lines[row].split())):
            row_indices = list(group)
            block = self.select(row_indices)
            yield block, block._parse_lines([lines[row] for row in row_indices], column_count, problem)

    def _check_mixed_decimal_marks(self, columns: slice) -> None:
        """Raises a `UserError` for a number such as 3.105 in `columns`, if the file's decimal mark is the comma."""
        if _is_comma_delimited(self.texts[0]) or not any("," in text for text in self.texts):
            return
        rows = [re.findall(r'[^;"\s]+', text) for text in self.texts]
        if not any(map(_NUMBER_WITH_DECIMAL_COMMA.fullmatch, itertools.chain.from_iterable(rows))):
            return
        for row, cells in enumerate(rows):
            if any(map(_NUMBER_WITH_THOUSANDS_DOT.search, cells[columns])):
                self.raise_row_error(
                    row, "has a dot, but the file has decimal commas. Save the numbers without a thousands separator"
                )

    def _normalize_delimiters(self) -> list[str]:
        """Returns the rows with whitespace as the delimiter and dots as decimal marks.

        The first row determines the delimiter. If that is not a comma, commas are decimal marks.
        """
        if not self.texts:
            return []
        text = "\n".join(self.texts).replace('"', " ")
        if _is_comma_delimited(self.texts[0]):
            return text.replace(",", " ").split("\n")
        if "," in text and len(_NUMBER_WITH_THOUSANDS_COMMA.findall(text)) == text.count(","):
            row = text.count("\n", 0, text.index(","))
            self.raise_row_error(row, "has a comma that may mark thousands or decimals. Save the numbers without it")
        text = text.replace(",", ".")
        if ";" in self.texts[0]:
            text = text.replace(";", " ")
        return text.split("\n")

    def _parse_lines(
        self, lines: list[str], column_count: int, problem: str, column_indices: range | None = None
    ) -> Float[np.ndarray, "rows columns"]:
        """Parses all `lines` in one call for speed. Only if that fails are they parsed singly, to locate the error."""
        if not lines:
            return np.zeros((0, column_count))
        values = _try_parse_lines(lines, column_count, column_indices)
        if values is None:
            invalid_rows = (
                row
                for row, line in enumerate(lines)
                if not line.strip() or _try_parse_lines([line], column_count, column_indices) is None
            )
            self.raise_row_error(next(invalid_rows), problem)
        return values


def _is_comma_delimited(row_text: str) -> bool:
    if ";" in row_text:
        return False
    # A decimal comma has no whitespace beside it, and a whitespace-delimited row has at least three cells.
    return len(row_text.split()) < 3 or re.search(r",\s|\s,", row_text) is not None


def _has_decimal_points(cells: Sequence[str], dotted_cells: Sequence[str]) -> bool:
    """Returns whether a row of alternating x and y coordinates rules out that dots separate thousands.

    `dotted_cells` are those of `cells` that have the form of 3.105.
    """
    small_integer_count = sum(1 for cell in cells if _INTEGER_BELOW_1000.fullmatch(cell))
    if len(dotted_cells) + small_integer_count < len(cells):
        return True  # a cell such as 200.5 or 3105
    if len(dotted_cells) == len(cells) >= 4:
        # A file with three decimals throughout has this form for a box near the origin. Read as decimals, that box
        # still spans a pixel or more.
        coordinates = [float(cell) for cell in dotted_cells]
        return max(np.ptp(coordinates[::2]), np.ptp(coordinates[1::2])) >= 1
    return False


def _try_parse_lines(
    lines: list[str], column_count: int, column_indices: range | None
) -> Float[np.ndarray, "rows columns"] | None:
    """Returns None unless each line has `column_count` numbers, all with a magnitude below `MAX_NUMBER`."""
    try:
        values = np.loadtxt(lines, comments=None, usecols=column_indices, ndmin=2)
    except ValueError:
        return None
    is_valid = values.shape == (len(lines), column_count) and np.abs(values).max() < MAX_NUMBER
    return values if is_valid else None
