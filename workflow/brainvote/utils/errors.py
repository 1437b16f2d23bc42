"""Exceptions that are reported without a traceback, and helpers that collect and format errors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_LISTED_ITEM_COUNT = 20


class JobError(RuntimeError):
    """A job failure that the message explains in full."""


class WriteError(JobError, OSError):
    """A file could not be written."""


class InputError(ValueError):
    """Invalid input. Each of `messages` states one error, its location and its fix."""

    def __init__(self, *messages: str) -> None:
        self.messages = list(dict.fromkeys(messages))
        count = len(self.messages)
        heading = f"The study cannot start: {count} error{'s' * (count != 1)} in its input."
        super().__init__("\n".join([heading, *(f"  - {message}" for message in self.messages)]))


@contextmanager
def collect_errors(errors: list[str]) -> Iterator[None]:
    """Suppress an `InputError` raised in the block, and append its messages to `errors`."""
    try:
        yield
    except InputError as error:
        errors.extend(error.messages)


@contextmanager
def prefix_errors(prefix: str, errors: list[str]) -> Iterator[list[str]]:
    """Collect errors as `collect_errors` does, starting each message with `prefix`.

    Messages that the block appends to the yielded list are prefixed and collected too.
    """
    block_errors: list[str] = []
    with collect_errors(block_errors):
        yield block_errors
    errors.extend(f"{prefix}: {message}" for message in block_errors)


def format_list(items: Iterable[object], separator: str = ", ") -> str:
    """Join `items` with `separator`, truncating a long list and counting the omitted items."""
    texts = [str(item) for item in items]
    omitted_count = len(texts) - _MAX_LISTED_ITEM_COUNT
    return separator.join(texts[:_MAX_LISTED_ITEM_COUNT]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def find_closest_match(word: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the option most similar to `word`, ignoring case; `None` if none reaches `cutoff`."""
    spellings = {option.casefold(): option for option in options}
    matches = get_close_matches(word.casefold(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def format_suggestion(word: str, options: Iterable[str]) -> str:
    """Return a sentence that suggests the option closest to `word`, or else lists `options`."""
    choices = list(dict.fromkeys(options))
    match = find_closest_match(word, choices)
    return (
        f"Did you mean '{match}'?"
        if match
        else f"Choose from: {format_list(choices) or 'nothing'}."
    )
