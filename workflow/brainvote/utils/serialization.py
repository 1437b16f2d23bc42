"""Serialization of nested records as JSON and plain arrays, without pickle.

Deserialization runs no code from the input. `Codec` writes the format of the model file, which
outlives releases. `ObjectCodec` extends it for files that only the same release reads.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

RecordT = TypeVar("RecordT")
NamedArrays = Mapping[str, NDArray[Any]]

_LAYOUT_KEY = "layout"
_COLLECTION_TYPES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class RecordSchema(Generic[RecordT]):
    """The names under which a file stores the fields of the dataclass `record_type`.

    `stored_names` is matched to the fields by position, so a field may be renamed but not moved.
    """

    record_type: type[RecordT]
    stored_names: tuple[str, ...]

    def encode(self, record: Any) -> dict[str, Any]:
        """Return the field values of `record`, keyed by stored name."""
        values = (getattr(record, field.name) for field in fields(record))
        return dict(zip(self.stored_names, values, strict=True))

    def decode(self, stored_values: Mapping[str, Any]) -> RecordT:
        """Build a record from field values keyed by stored name.

        Raises
        ------
        ValueError
            If `stored_values` has a missing or an extra key.
        """
        if set(stored_values) != set(self.stored_names):
            raise ValueError(f"Expected the fields {self.stored_names}, got {list(stored_values)}.")
        return self.record_type(*(stored_values[name] for name in self.stored_names))


class Codec:
    """Serializes trees of JSON values, arrays and registered dataclasses.

    Parameters
    ----------
    schemas_by_tag
        Schema of each supported dataclass, keyed by the type tag that is stored with its values.
    """

    def __init__(self, schemas_by_tag: Mapping[str, RecordSchema[Any]]) -> None:
        self._schemas_by_tag = schemas_by_tag
        self._tags_by_type = {schema.record_type: tag for tag, schema in schemas_by_tag.items()}

    def serialize(self, value: Any) -> dict[str, NDArray[Any]]:
        """Return the numbered arrays of `value`, and `layout`: its JSON, which refers to them."""
        arrays: dict[str, NDArray[Any]] = {}
        layout = json.dumps(self._encode(value, arrays))
        return arrays | {_LAYOUT_KEY: np.array(layout)}

    def deserialize(self, arrays: NamedArrays) -> Any:
        """Rebuild the value for which `serialize` returned `arrays`."""
        return self._decode(json.loads(str(arrays[_LAYOUT_KEY])), arrays)

    def _encode(self, value: Any, arrays: dict[str, NDArray[Any]]) -> Any:
        """Return the JSON node of `value`, adding the arrays that it contains to `arrays`."""
        if isinstance(value, np.ndarray):
            name = str(len(arrays))
            arrays[name] = value
            return {"array": name}
        if is_dataclass(value):
            tag = self._tags_by_type[type(value)]
            return {"kind": tag} | self._encode(self._schemas_by_tag[tag].encode(value), arrays)
        if isinstance(value, dict):
            return {"parts": {key: self._encode(item, arrays) for key, item in value.items()}}
        if isinstance(value, list):
            return [self._encode(item, arrays) for item in value]
        return value

    def _decode(self, node: Any, arrays: NamedArrays) -> Any:
        """Return the value of a JSON node."""
        if isinstance(node, list):
            return [self._decode(item, arrays) for item in node]
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return arrays[node["array"]]
        values = {key: self._decode(item, arrays) for key, item in node["parts"].items()}
        return self._schemas_by_tag[node["kind"]].decode(values) if "kind" in node else values


class ObjectCodec(Codec):
    """Also serializes tuples, sets, paths, NumPy scalars, non-string keys and brainvote objects.

    An object is stored under the name of its class, whose module must already be imported when it
    is deserialized. Its constructor is not called.
    """

    def __init__(self) -> None:
        super().__init__({})

    def _encode(self, value: Any, arrays: dict[str, NDArray[Any]]) -> Any:
        value_type = type(value)
        if isinstance(value, dict):
            if all(type(key) is str for key in value):
                return super()._encode(value, arrays)
            return {"items": self._encode(list(map(list, value.items())), arrays)}
        if value is None or value_type in (str, int, float, bool, list):
            return super()._encode(value, arrays)
        if isinstance(value, np.ndarray):
            return super()._encode(value, arrays)
        if isinstance(value, np.generic):
            return {"scalar": [value.item(), value.dtype.str]}
        if isinstance(value, Path):
            return {"path": str(value)}
        if value_type in _COLLECTION_TYPES.values():
            return {value_type.__name__: self._encode(list(value), arrays)}
        _require_package_class(value_type)
        state = list(value) if isinstance(value, tuple) else vars(value)
        return {"object": [value_type.__module__, value_type.__name__, self._encode(state, arrays)]}

    def _decode(self, node: Any, arrays: NamedArrays) -> Any:
        if not isinstance(node, dict) or "array" in node or "parts" in node:
            return super()._decode(node, arrays)
        ((tag, encoded),) = node.items()
        content = self._decode(encoded, arrays)
        if tag == "items":
            return dict(content)
        if tag == "scalar":
            return np.array(*content)[()]
        if tag == "path":
            return Path(content)
        return _restore_object(*content) if tag == "object" else _COLLECTION_TYPES[tag](content)


def _restore_object(module_name: str, class_name: str, state: Any) -> Any:
    """Create an instance of a brainvote class from its attributes, or its items for a tuple."""
    object_type = getattr(sys.modules[module_name], class_name)
    _require_package_class(object_type)
    if issubclass(object_type, tuple):
        return tuple.__new__(object_type, state)
    instance = object.__new__(object_type)
    vars(instance).update(state)
    return instance


def _require_package_class(object_type: type) -> None:
    """Raise `TypeError` unless brainvote defines `object_type`."""
    if not object_type.__module__.startswith("brainvote."):
        raise TypeError(
            f"Unsupported type {object_type.__module__}.{object_type.__name__}: expected a JSON "
            "value, collection, path, array or brainvote class."
        )
