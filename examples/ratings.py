"""Reads a file of ratings, in the forms that people have them."""

import codecs
import csv
import re
from pathlib import Path

import pandas as pd

SEPARATORS = ("::", "\t", ";", ",")
COLUMNS = {
    "user": ("user", "customer"),
    "item": ("item", "movie", "product", "book"),
    "rating": ("rating", "score"),
}


class BadRatings(ValueError):
    pass


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadRatings(f"it cannot be read: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Excel's "Unicode Text"
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise BadRatings("it is not plain text. Unpack it, or save it as CSV")
    return data.decode("utf-8-sig", errors="surrogateescape")  # ids need only stay distinct


def _numbers(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column.str.replace(",", "."), errors="coerce")  # spreadsheets write 3,5


def _named_columns(header: list[str]) -> list[int]:
    """Where the user, the item and the rating are: by their names if they have the usual ones."""
    names = [re.sub("[^a-z]", "", name.lower()) for name in header]
    found = []
    for column, words in COLUMNS.items():
        suffixes = ("",) if column == "rating" else ("", "id")
        found.append(
            next(
                (
                    place
                    for place, name in enumerate(names)
                    if name in {word + end for word in words for end in suffixes}
                ),
                None,
            )
        )
    if None not in found:
        return found
    if len(header) > 3 or any(place not in (None, usual) for usual, place in enumerate(found)):
        raise BadRatings(
            f"its header, {', '.join(header)}, leaves it unclear. Name three columns user, item and rating"
        )
    return [0, 1, 2]


def read(path: Path) -> pd.DataFrame:
    """The columns user, item and rating. Raises BadRatings, saying why."""
    lines = {number: line for number, line in enumerate(_text(path).splitlines(), 1) if line.strip(" \t,;")}
    # Lines above the first with three cells are a title, or Excel's hint of the separator.
    top, separator = next(
        (
            (number, each)
            for number, line in lines.items()
            for each in SEPARATORS
            if sum(bool(cell.strip()) for cell in line.split(each)) >= 3
        ),
        (0, None),
    )
    title = [number for number, line in lines.items() if number < top and not line.startswith("sep=")]
    lines = {number: line for number, line in lines.items() if number >= top}
    if separator is None:
        raise BadRatings(
            "it must hold a user, an item and a rating on each line, apart by ::, tabs, ; or commas"
        )
    if separator == "::":  # the csv module takes one character
        lines, separator = {number: line.replace("::", "\x1f") for number, line in lines.items()}, "\x1f"
    try:
        cells = [
            [cell.strip() for cell in row]
            for row in csv.reader(lines.values(), delimiter=separator, skipinitialspace=True)
        ]
    except csv.Error as error:
        raise BadRatings(f"it is not valid CSV: {error}") from None
    if len(cells) != len(lines):
        raise BadRatings("a quotation mark is never closed")
    width, columns = max(3, len(cells[0])), [0, 1, 2]
    table = pd.DataFrame([(row + [""] * width)[:width] for row in cells], index=list(lines), dtype=object)
    if _numbers(table[2][:1]).isna().all() and not re.search("[0-9]", table.iloc[0, 0]):
        table, columns = table[1:], _named_columns(cells[0])
    elif title:
        raise BadRatings(f"line {title[0]} lacks a user, an item or a rating. If it is a title, add a header")
    ratings = table[columns].set_axis(list(COLUMNS), axis=1)
    ratings["rating"] = _numbers(ratings["rating"])
    faulty = ~(ratings["rating"].abs() < float("inf")) | (ratings["user"] == "") | (ratings["item"] == "")
    if faulty.any():
        raise BadRatings(f"line {faulty.idxmax()} lacks a user, an item or a rating that is a number")
    if len(ratings) < 5:
        raise BadRatings(f"it has {len(ratings)} ratings, and holding out every fifth takes at least 5")
    return ratings
