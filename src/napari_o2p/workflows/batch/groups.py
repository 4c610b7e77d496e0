"""Assigning each image of a batch run to a group, such as a treatment, a well or a dose."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_o2p.io.formats import get_stem
from napari_o2p.workflows.batch.sources import (
    ImageSource,
    escape_undecodable,
    get_relative_directories,
    normalize_path,
)

DELIMITERS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
GROUP_HEADINGS = ("group", "groups", "condition", "treatment")  # in order of preference
MAX_TABLE_BYTES = 64 << 20
MAX_LISTED_NAMES = 5

NameIndex = dict[str, list[ImageSource]]


@dataclass(frozen=True)
class Grouping:
    """The rule that gives each image its group. By default, the group is the subdirectory.

    Attributes
    ----------
    pattern : str, optional
        A regular expression that is searched for in the file name, and then in the relative path.
        The group is its captured groups, joined by spaces, or else the whole match.
    table_path : Path, optional
        A CSV file with a column of file names and one of groups.
    """

    pattern: str | None = None
    table_path: Path | None = None

    def __post_init__(self) -> None:
        if self.pattern is not None and self.table_path is not None:
            raise ValueError("Got both a group pattern and a table of groups; expected one.")
        try:
            re.compile(self.pattern or "")
        except re.PatternError as error:
            raise ValueError(
                f"The group pattern '{self.pattern}' is not a regular expression: {error}."
            ) from error

    def assign_groups(
        self, sources: Sequence[ImageSource]
    ) -> tuple[dict[ImageSource, str], list[str]]:
        """Return each image's group, and notes that name the images without one.

        Raises ValueError if the pattern or the table matches no image.
        """
        if self.table_path is not None:
            rule, groups = self.table_path.name, _read_groups(self.table_path, sources)
        elif self.pattern is not None:
            rule = f"The group pattern '{self.pattern}'"
            groups = {source: _match_pattern(self.pattern, source) for source in sources}
        else:
            directories = get_relative_directories(sources)
            return {source: escape_undecodable(directories[source]) for source in sources}, []
        ungrouped = [source.display_name for source in sources if not groups.get(source)]
        names = ", ".join(ungrouped[:MAX_LISTED_NAMES])
        if len(ungrouped) > MAX_LISTED_NAMES:
            names += f" and {len(ungrouped) - MAX_LISTED_NAMES} more"
        notes = [f"{rule} gives no group for {names}."] if ungrouped else []
        if ungrouped and len(ungrouped) == len(sources):
            raise ValueError(notes[0])
        notes += _find_similar_names(set(groups.values()))
        return {source: groups.get(source, "") for source in sources}, notes


def _find_similar_names(groups: set[str]) -> list[str]:
    """Return a note for groups that may be one. They stay apart, since genotypes differ by case."""
    spellings: dict[str, list[str]] = {}
    for group in sorted(groups):
        spellings.setdefault(re.sub(r"[\s_]|\.$", "", _normalize(group)), []).append(group)
    return [
        f"The groups {' and '.join(map(repr, names))} are kept apart; check their spelling."
        for names in spellings.values()
        if len(names) > 1
    ]


def _match_pattern(pattern: str, source: ImageSource) -> str:
    for name in (escape_undecodable(source.name), source.display_name):
        if match := re.search(pattern, name):
            return " ".join(filter(None, match.groups())) or match[0]
    return ""


def _read_groups(path: Path, sources: Sequence[ImageSource]) -> dict[ImageSource, str]:
    """Read a table of groups. The images' names identify its delimiter and its name column."""
    text, name_index = _read_text(path), _index_names(sources)

    def count_names(rows: list[list[str]]) -> Counter[int]:
        names = {(index, cell) for row in rows for index, cell in enumerate(row)}
        return Counter(sorted(index for index, cell in names if _normalize(cell) in name_index))

    tables = [_parse_rows(path, text, delimiter) for delimiter in DELIMITERS]
    rows = max(tables, key=lambda rows: max(count_names(rows).values(), default=0))
    if not (name_counts := count_names(rows)):
        raise ValueError(
            f"{path.name} names none of the images, such as {sources[0].display_name}; expected a "
            "column of file names and a column of groups."
        )
    name_column = name_counts.most_common(1)[0][0]
    matches = {
        index: name_index[name]
        for index, row in enumerate(rows)
        if (name := _normalize(row[name_column])) in name_index
    }
    group_column = _find_group_column(path, rows, name_column, list(matches))
    groups: dict[ImageSource, str] = {}
    for index, row_sources in matches.items():
        group = " ".join(rows[index][group_column].replace("\0", " ").split())
        for source in row_sources:
            if groups.setdefault(source, group) != group:
                raise ValueError(
                    f"Row {index + 1} of {path.name} puts {source.display_name} in the group "
                    f"{group!r}, but an earlier row puts it in {groups[source]!r}. Give each image "
                    "one row, with its subdirectory if file names repeat."
                )
    return groups


def _read_text(path: Path) -> str:
    from charset_normalizer import from_path

    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_TABLE_BYTES >> 20} MB.")
    if (decoded := from_path(path, cp_isolation=ENCODINGS, threshold=1).best()) is None:
        raise ValueError(f"{path.name} is not a text file. Save it as CSV UTF-8.")
    return str(decoded)


def _parse_rows(path: Path, text: str, delimiter: str) -> list[list[str]]:
    """Split `text` into rows, which are padded to the same length."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = list(reader)
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {path.name} is not CSV: {error}.") from error
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _find_group_column(
    path: Path, rows: list[list[str]], name_column: int, row_indices: list[int]
) -> int:
    """Return the column headed "group" or a synonym, or else the only other one with values."""
    other_columns = [column for column in range(len(rows[0])) if column != name_column]
    for heading in GROUP_HEADINGS:
        for row in rows[: row_indices[0]]:
            if matching := [x for x in other_columns if _normalize(row[x]) == heading]:
                return matching[0]
    columns = [x for x in other_columns if any(rows[index][x].strip() for index in row_indices)]
    if len(columns) != 1:
        raise ValueError(
            f"{path.name} has {len(columns)} columns beside the file names; expected one, or one "
            "with the heading 'group'."
        )
    return columns[0]


def _index_names(sources: Sequence[ImageSource]) -> NameIndex:
    """Index the images by each trailing part of their path, with and without suffix and scene."""
    name_index: NameIndex = {}
    for source in sources:
        path = normalize_path(source.root or source.path)
        directories = path.parent.as_posix().split("/")
        names = {
            _normalize(escape_undecodable("/".join([*directories[start:], name])))
            for name in (source.name, source.stem, path.name, get_stem(path))
            for start in range(len(directories) + 1)
        }
        for name in names:
            name_index.setdefault(name, []).append(source)
    return name_index


def _normalize(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return name.replace("\\", "/").removeprefix("./")
