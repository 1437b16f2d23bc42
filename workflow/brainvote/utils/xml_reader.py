"""Parsing of users' XML files, without entity expansion."""

from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from brainvote.utils.errors import InputError


class _StopParsing(Exception):
    """The requested part of the document has been parsed."""


def read_xml(path: Path, last_tag: str = "") -> Element:
    """Parse the XML file at `path`, and return its root element.

    Parameters
    ----------
    path
        File to parse.
    last_tag
        If given, parsing stops after the first element with this tag.

    Raises
    ------
    InputError
        If the file is unreadable, is malformed, or declares an entity.
    """
    builder, parser = TreeBuilder(), expat.ParserCreate()
    document = builder.start("document", {})

    def end_element(tag: str) -> None:
        builder.end(tag)
        if tag == last_tag:
            raise _StopParsing

    def reject_entity(name: str, *_: object) -> None:
        raise InputError(
            f"{path} declares the XML entity '{name}', and entities are not expanded. Remove the "
            "declaration, and write its text in full."
        )

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = builder.start, end_element
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, reject_entity
    try:
        with suppress(_StopParsing):
            parser.Parse(path.read_bytes(), True)
    except InputError:
        raise
    except (OSError, expat.ExpatError, LookupError, ValueError) as error:
        raise InputError(f"{path} cannot be read as XML ({error}). Check or replace it.") from error
    return document[0]
