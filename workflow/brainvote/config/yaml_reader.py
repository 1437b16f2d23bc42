"""A YAML reader for config files that loads every scalar as a string."""

from pathlib import Path
from typing import Any, ClassVar

import yaml

from brainvote.utils.errors import InputError

MAX_CONFIG_BYTES = 2_000_000
MAX_NODE_COUNT = 200_000


class _StringLoader(yaml.SafeLoader):
    """Leaves type conversion to the schema: YAML would read the id 007 as 7 and No as false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first_character: [
            (tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        """Limit the node count first: aliases can expand exponentially or be cyclic."""
        nodes: list[Any] = [node]
        for child in nodes:
            if isinstance(child, yaml.SequenceNode):
                nodes += child.value
            elif isinstance(child, yaml.MappingNode):
                nodes += [key_or_value for pair in child.value for key_or_value in pair]
            if len(nodes) > MAX_NODE_COUNT:
                raise OverflowError
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys, of which PyYAML would silently keep the last."""
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                message = f"`{key.value}` is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=message, problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file `path`, with each scalar as a string or `None`.

    Raises
    ------
    InputError
        If the file is unreadable, too large, not valid YAML, or not a mapping.
    """
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise OverflowError
        with path.open("rb") as file:
            content = yaml.load(file, _StringLoader)
    except OSError as error:
        raise InputError(
            f"{path.absolute()}: {error.strerror}. A study is a directory with a config.yaml."
        ) from error
    except (OverflowError, RecursionError) as error:
        raise InputError(
            f"{path.name} is too large: the limits are {MAX_CONFIG_BYTES / 1e6:g} MB, and "
            f"{MAX_NODE_COUNT:,} "
            "values after expanding each *alias. Keep long lists in the sample sheet."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{path.name} is not valid YAML: {' '.join(str(error).split())}. Save it as UTF-8, "
            "use plain spaces (no tabs, and none pasted from a web page), write / in paths, and "
            "put paths that contain {braces} in quotes."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path.name} contains no settings. Write lines such as `samples: a.tsv`.")
    return content
