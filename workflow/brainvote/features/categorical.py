"""The names `column=level` of the features that encode a table's categorical columns."""

from collections.abc import Callable, Sequence

# Text with more levels than this, or than half of its cells, holds ids, dates or comments.
MAX_LEVEL_COUNT = 20
_SEPARATOR = "="


def format_indicator_name(column_name: str, level: str) -> str:
    """Return the name of the feature that is 1 for `level` and 0 for the other levels."""
    return f"{column_name}{_SEPARATOR}{level}"


def parse_feature_names(
    feature_names: Sequence[str], has_column: Callable[[str], bool]
) -> dict[str, list[str]]:
    """Recover the columns, and the levels of the categorical ones, from a study's features.

    Parameters
    ----------
    feature_names
        The names in the group's `FeatureLayout`.
    has_column
        Whether the new table has a column. It decides the split, since both a column's name and a
        level may contain the separator.

    Returns
    -------
    dict of str to list of str
        The levels of each column; none for a numeric one.
    """
    levels: dict[str, list[str]] = {}
    for name in feature_names:
        if _SEPARATOR not in name or has_column(name):
            levels[name] = []
        else:
            prefixes = [name[:index] for index, sign in enumerate(name) if sign == _SEPARATOR]
            column_name = next(filter(has_column, reversed(prefixes)), prefixes[0])
            levels.setdefault(column_name, []).append(name[len(column_name) + 1 :])
    return levels
